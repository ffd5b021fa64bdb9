# Weights & Biases. A null takes wandb's own default, or its environment variable.
project: ${oc.env:WANDB_PROJECT,cardcp}
entity: null
group: null  # null gives each start of a command its own
tags: []
details: false  # true also sends plots of single rows, and metrics that name a class or level
wandb:  # +logger.wandb.<name> is any other argument of the class, or of wandb.init
  _target_: lightning.pytorch.loggers.WandbLogger
  project: ${..project}
  entity: ${..entity}
  group: ${..group}
  tags: ${..tags}
