# f_φ alone. A null is chosen by the number of training rows.
_target_: cardcp.models.prior.Prior
prior:
  epochs: null
  batch_size: null
  lr: 0.02
  decay: cosine
  weight_decay: 0.05
  beta2: 0.95
  ema: 0.98
  tolerance: 0.005
  members: null    # 8, or 1 with a paper's backbone
  weighting: null  # 1, or 0 with a paper's backbone
