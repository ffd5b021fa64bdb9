# A mixture's closed form, and a learned correction. model.diffusion has its sizes.
_target_: cardcp.targets.mixture_denoiser
# For several targets:
rank: null   # of the covariances, beyond their diagonal: 8, which is full up to 9 targets
depth: null  # of a residual network that is kept only if it is better: 0, for none
