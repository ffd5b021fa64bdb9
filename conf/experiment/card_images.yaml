# @package _global_
# The CARD paper's PIW and t-test tables, from 100 draws an image of a learned diffusion on f_φ's
# features. For its other data sets, run it again with data=cifar100, for example, and the same runs=.
defaults:
  - override /denoiser: paper_features
  - override /sampler: blurred

n_samples: 100
alpha: 0.04  # at 0.1 the top class alone would be enough
backbone:
  name: ${oc.select:protocol.backbone.${hydra:runtime.choices.data},null}

protocol:
  # These take a pretrained backbone, where the paper's was trained on them from scratch.
  backbone: {cifar10: resnet18.a1_in1k, cifar100: resnet18.a1_in1k}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: fashion_mnist,cifar10
