format_version: 2
data:
  kind: table
  root: null
  path: /tmp/cardcp-sample/rows.csv
  task: classification
  split: 0
  test: 0.1
  calibration: 0.2
  validation: null
  discrete: null
  scaling: robust
  separator: null
  decimal: null
  encoding: null
  header: null
  sheet: null
  dayfirst: null
  missing: null
  target: c
  image: null
  numeric: []
  categorical: []
  dates: []
  ignore: []
  group: null
  time: null
  weight: null
model:
  kind: prior
  prior:
    from: null
    epochs: 30
    batch_size: 128
    lr: 0.02
    sha256: null
    optimizer: adam
    lr_schedule: cosine
    weight_decay: 0.05
    beta2: 0.95
    ema: 0.98
    tolerance: 0.005
    validation: 0.2
    members: 2
    noise_weighting: 1.0
    neighbours: 0
    trees: false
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
  kind: ode
  steps: 16
n_samples: 100
method:
  kind: cp
score:
  kind: raps
  temperature: null
  penalty: null
  k_reg: null
  recalibration: null
alpha: 0.1
empty: never
trainer:
  kind: auto
  devices: 1
  num_nodes: 1
  precision: null
  threads: null
  workers: null
  accelerator: auto
callbacks: {}
logger:
  kind: csv
automatic:
- n_samples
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
- backbone.kind
- backbone.activation
- backbone.dropout
- sampler.kind
- sampler.steps
- score.kind
launch: 9379ce490fca
versions:
  cardcp: 0.2.0
  torch: 2.14.1
  lightning: 2.6.6
  numpy: 2.4.6
  scikit-learn: 1.9.1
fingerprint: acb66a040954863b
