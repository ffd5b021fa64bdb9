# @package _global_
# Forecasts of five data sets over three seeds, by the diffusion and by its Gaussian (depth 0).
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      data: m4_hourly,m4_weekly,etth2,vic_electricity,australia_tourism
      denoiser.depth: 2,0
