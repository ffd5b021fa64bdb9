format_version: 3
data:
  kind: toy_sinusoidal
  root: null
  path: null
  task: regression
  split: 0
  test: 0.2
  calibration: 0.2
  validation: null
  discrete: null
  bounds: null
  scaling: robust
  shape: sinusoidal
  target: y
  rows: 150
model:
  kind: card
  prior:
    from: null
    epochs: 30
    batch_size: 128
    lr: 0.04
    sha256: null
    optimizer: soap
    lr_schedule: cosine
    weight_decay: 0.05
    beta2: 0.95
    ema: 0.98
    tolerance: 0.005
    validation: 0.2
    members: 2
    noise_weighting: 1.0
    neighbours: 0
    tiles: false
    trees: null
  diffusion:
    epochs: 2
    batch_size: 128
    lr: 0.005
    timesteps: 1000
    optimizer: adam
    lr_schedule: cosine
    weight_decay: 0.01
    beta2: 0.95
    clip: 1.0
    ema: 0.98
    tolerance: 0.003
    width: 3
    members: 2
    components: 2
prior:
  kind: auto
backbone:
  kind: mlp
  widths:
  - 4
  activation: silu
  dropout: 0.0
  waves: 0
denoiser:
  kind: auto
schedule:
  kind: auto
seed: 0
training: {}
sampler:
  kind: closed_form
  steps: 16
n_samples: 20
method:
  kind: cp
score:
  kind: quantile
alpha: 0.1
empty: never
trainer:
  kind: cpu
  devices: 1
  num_nodes: 1
  precision: null
  threads: null
  workers: null
  accelerator: cpu
callbacks: {}
logger:
  kind: csv
automatic:
- data.task
- data.scaling
- model.prior.batch_size
- model.prior.lr
- model.prior.optimizer
- model.prior.ema
- model.prior.tolerance
- model.prior.validation
- model.prior.noise_weighting
- model.prior.neighbours
- model.diffusion.batch_size
- model.diffusion.lr
- backbone.kind
- backbone.activation
- backbone.dropout
- sampler.kind
- sampler.steps
- score.kind
launch: 94bbbefd54f1
versions:
  cardcp: 0.2.0
  torch: 2.14.1
  lightning: 2.6.6
  numpy: 2.4.6
  scikit-learn: 1.9.1
sources: {}
fingerprint: 9cf01f4219f1ff2d+280838472232
