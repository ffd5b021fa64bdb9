# @package _global_
# The NCP paper's table of interval lengths: CP and NCP around one small MLP. For the other data
# sets, run it again with data=facebook_1, for example, and the same runs=.
defaults:
  - override /model: prior
  - override /backbone: mlp_ncp

data:  # 60% of the rows train, 20% calibrate and 20% test
  test: 0.2
  calibration: 0.25

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: concrete,gas_turbine,protein,blog
      data.split: range(5)
      method: cp,ncp
