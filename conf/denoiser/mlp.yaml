# A residual network that predicts the velocity. For several targets it starts from their mixture.
_target_: cardcp.targets.mlp_denoiser
depth: 3
width: null  # model.diffusion.width
rank: null   # as for denoiser=mixture
