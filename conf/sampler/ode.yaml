_target_: cardcp.diffusion.samplers.ProbabilityFlow
steps: 16
