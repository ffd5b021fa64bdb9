# The CARD paper's f_φ for FashionMNIST.
_target_: cardcp.networks.images.small.LeNet5
