# The paper's recipe. A null takes the paper's value for the data set and the task.
_target_: cardcp.models.card_paper.CardPaper
prior:
  from: null
  sha256: null
  epochs: null
  patience: null
  validation: null
  refit: null
  batch_size: null
  lr: null
  lr_schedule: null
  weight_decay: null
  amsgrad: null
diffusion:
  epochs: null
  batch_size: null
  lr: 0.001
  lr_schedule: null
  amsgrad: null
  clip: 1.0
  ema: 0.9999
  timesteps: null
  beta_end: null  # 0.02, but 0.4 on the two toys with 50 timesteps
  width: null
  depth: null     # 3, but 2 on ImageNet
