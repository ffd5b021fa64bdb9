tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: null  # the run's logs/
  name: tensorboard
  version: ''
  default_hp_metric: false
