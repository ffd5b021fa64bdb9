# f_φ alone. A null is chosen by the kind and the number of training rows.
_target_: cardcp.models.prior_only.PriorOnly
prior:
  from: null    # a run whose f_φ to take, with all its settings
  sha256: null  # of that run's weights; filled in
  epochs: null
  batch_size: null
  lr: null
  optimizer: null
  lr_schedule: cosine
  weight_decay: 0.05
  beta2: 0.95
  ema: null
  tolerance: null
  validation: null  # the share of rows that a lone network holds out
  members: null     # 8 for a table; 1 for images, or with a paper's backbone
  noise_weighting: null
  neighbours: null  # 0. With 32, the nearest training rows correct each number, and all are saved
  tiles: null       # whether boosted tilings correct the networks, for a table of numbers
  loss: {_target_: null}  # of (outputs, y), in place of the squared error or the cross-entropy
  trees: null       # whether boosted trees join the networks, for a table of classes
