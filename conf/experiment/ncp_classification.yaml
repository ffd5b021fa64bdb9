# @package _global_
# The NCP paper's table of set sizes, on the saved logits in $CARDCP_DATA/logits.
defaults:
  - override /data: logits

data:
  test: 0.7  # 3,000 of 10,000 rows calibrate
alpha: ${oc.select:protocol.alpha.${data.name},0.1}

protocol:
  # These models are right more than 90% of the time, so the paper asks for 96%.
  alpha: {cifar10_resnet20: 0.04, cifar10_repvgg_a2: 0.04, fashion_mnist_cnn: 0.04}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.name: cifar100_repvgg_a2,cifar100_resnet20,cifar10_repvgg_a2,cifar10_resnet20,fashion_mnist_cnn
      data.split: range(5)
      method: naive,cp,ncp
      score: aps,raps,lac
