# The CARD paper's noise network.
_target_: cardcp.denoisers.paper.PaperDenoiser
depth: 3
width: null  # model.diffusion.width
