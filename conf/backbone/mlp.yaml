# Null widths are chosen by the number of training rows.
_target_: cardcp.networks.mlp.MLP
widths: null
activation: silu
dropout: 0.0
waves: 4
