# The CARD paper's noise network, reading f_φ's frozen features in place of an image's pixels.
_target_: cardcp.denoisers.paper.FeatureDenoiser
depth: null  # 3
width: null  # model.diffusion.width
