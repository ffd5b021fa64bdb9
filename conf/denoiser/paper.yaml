# The CARD paper's noise network.
_target_: cardcp.denoisers.paper.PaperDenoiser
depth: null  # 3
width: null  # model.diffusion.width
