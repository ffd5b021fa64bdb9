# The paper's Algorithm 2 in a few steps, the last of which adds noise too. For PIW of classes.
_target_: cardcp.diffusion.blurred.Blurred
steps: 10
blur: 0.1  # the sd of that noise
