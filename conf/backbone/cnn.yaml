# The default for images of up to 64 pixels a side.
_target_: cardcp.networks.images.small.CNN
width: 16
