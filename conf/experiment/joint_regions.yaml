# @package _global_
# The sizes of joint regions, as in Braun, Berta, Jordan and Bach (2025): of the default model, and
# of its mixture alone.
data:  # 80% of the rows train, 10% calibrate and 10% test
  test: 0.1
  calibration: 0.1111

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: bias,casp,house,taxi,rf1,scm20d
      data.split: range(5)
      denoiser: auto,mixture
      score: density,hdr
