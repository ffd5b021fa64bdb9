# The ODE's exact solution where the denoiser has one, and otherwise the ODE in this many steps.
_target_: cardcp.diffusion.samplers.ClosedForm
steps: 16
