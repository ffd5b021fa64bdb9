# ResNet-18 for 32 × 32 images. For ImageNet's, use backbone=timm.
_target_: cardcp.networks.images.small.ResNet
depth: 18
