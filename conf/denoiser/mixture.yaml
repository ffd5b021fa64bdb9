# A mixture's closed form, and a learned correction. model.diffusion has its sizes.
_target_: cardcp.targets.mixture_denoiser
