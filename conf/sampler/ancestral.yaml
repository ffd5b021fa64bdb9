# The paper's Algorithm 2.
_target_: cardcp.diffusion.samplers.Ancestral
steps: null  # every timestep
