# @package _global_
# The CARD paper's confidence table, from 100 draws an image. For its other data sets, or a
# pretrained backbone, run it again with data=cifar100, for example, and the same runs=.
n_samples: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: fashion_mnist,cifar10
