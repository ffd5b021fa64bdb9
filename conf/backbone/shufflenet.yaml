# ShuffleNet V2, the one network of the NCP paper that timm lacks.
_target_: cardcp.networks.images.published.ShuffleNet
weights: pretrained
