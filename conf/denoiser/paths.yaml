# For series: a Student's t of the whole path, and a diffusion that learns what it misses.
_target_: cardcp.denoisers.paths.PathDenoiser
depth: 2     # with 0, the paths are Gaussian
width: null  # model.diffusion.width
