# A residual network that predicts the velocity.
_target_: cardcp.denoisers.mlp.MLPDenoiser
depth: 3
width: null  # model.diffusion.width
