# Six targets with 64 modes, on which the learned diffusion beats its mixture.
_target_: cardcp.data.toys.Corners
target: [y0, y1, y2, y3, y4, y5]
rows: 6000
test: 0.1
