# Hydra's Optuna sweeper, with a search space for model=card. It needs the extra cardcp[optuna].
# A key that the command line sets is fixed, and one that it gives a range is searched too.
defaults:
  - optuna
  - _self_

sampler:
  seed: 0  # the same command tries the same trials, and so reuses their runs
direction: minimize
n_trials: 20
n_jobs: 2  # trials proposed at once, which a launcher may run side by side
params:
  model.prior.lr: tag(log, interval(0.001, 0.03))
  model.prior.weight_decay: tag(log, interval(0.001, 0.3))
  model.diffusion.lr: tag(log, interval(0.001, 0.02))
