# A null is chosen by the size of the training table.
_target_: cardcp.networks.mlp.MLP
widths: null
activation: silu
dropout: 0.0
waves: null
