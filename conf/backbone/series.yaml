# For series: residual MLPs around a seasonal average.
_target_: cardcp.networks.series.SeriesMLP
width: 128
depth: 2
dropout: 0.1
