# The settings of every command. docs/reference.md explains each key.
defaults:
  - _self_
  - data: digits
  - model: card
  - prior: auto
  - backbone: auto
  - denoiser: auto
  - schedule: auto
  - sampler: auto
  - method: cp
  - score: auto
  - trainer: auto
  - callbacks: none
  - logger: csv
  - experiment: null
  - override hydra/sweeper: cardcp
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

seed: 0
runs: runs        # the parent of all run folders
run: null         # one run's folder; derived from the settings if null
overwrite: false
objective: null   # the metric that a job returns to a tuner: validation_crps, or _nll for classes

input: null       # new rows: labelled for calibrate and evaluate, or not for predict
output: null      # what predict or export writes: predictions.csv, or model.onnx
name: null        # of the calibration that train or calibrate makes
calibration: null # which to predict with, or to check: a name, or latest; the run's first if null
batch: null       # names the rows of input= for method=online; a name that it has had is skipped
check: null       # true has evaluate exit with 3 if coverage is lower than chance allows
quantiles: null   # extra ones for predict to write
above: null       # thresholds t, for it to write P(Y > t)
keep: null        # input columns for it to pass through

alpha: 0.1        # the share of misses allowed
empty: never      # never, pad or allow
n_samples: null   # draws a row: 1,000 for numbers, 100 for classes, 200 for a forecast

data:
  root: null      # $CARDCP_DATA, else the user's cache folder
  path: null
  task: auto
  split: 0
  test: 0.1
  calibration: 0.2
  validation: null  # a share of the training rows, set aside to give the validation metrics
  discrete: null  # whether the target is a whole number: auto, true or false
  bounds: null    # [low, high] of every target; either may be null. No region goes beyond them
  scaling: null   # robust, or plain with a paper's model or backbone
  # How data=table's file, or that of input=, is saved. Each is guessed if null.
  separator: null
  decimal: null
  encoding: null
  header: null
  sheet: null
  dayfirst: null
  missing: null

trainer:          # +trainer.<name> adds any other argument of Lightning's Trainer
  _target_: null
  devices: 1
  num_nodes: 1
  precision: null # mixed for a backbone on a GPU, else 32-true
  threads: null   # 1 for a small table, else this job's share of the cores
  workers: null   # processes that decode images: none on a CPU, else one for each core

# Keys that only some choices of a group have. They stand here so that a sweep over the group can
# set them; a choice without the key ignores it.
model:
  prior: {from: null, epochs: null, batch_size: null, lr: null}
  diffusion: {epochs: null, batch_size: null, lr: null, timesteps: null}
prior: {_target_: null}
backbone: {_target_: null, widths: null, activation: null, dropout: null, waves: null,
           name: null, weights: null, mode: null, size: null, mirror: null,
           width: null, depth: null}
denoiser: {_target_: null, depth: null}
schedule: {_target_: null, beta_start: null, beta_end: null}
sampler: {steps: null, blur: null, _target_: null}
method: {k: null, bandwidth: null, radius: null, weighting: null, exact: null,
         step: null, window: null, delay: null, folds: null, delta: null,
         by: null, weights: null, shift: null}
score: {_target_: null, temperature: null, penalty: null, k_reg: null, recalibration: null,
        one_sided: null}
callbacks: {}
metrics: {}       # +metrics.<name>._target_ adds any torchmetrics Metric
logger: {_target_: null}

hydra:
  job: {name: cardcp, chdir: false}
  output_subdir: null  # the run folder holds the settings
  run: {dir: .}
  sweep:
    dir: ${runs}/.sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
