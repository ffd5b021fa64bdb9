# The ODE in half the steps, which is enough for denoiser=paths.
_target_: cardcp.diffusion.samplers.ProbabilityFlow
steps: 8
