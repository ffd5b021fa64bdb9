early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: validation_loss  # of each stage. prior/validation_loss would stop only f_φ
  patience: 10
