# The NCP paper's network for numbers.
_target_: cardcp.networks.mlp.MLP
widths: [15, 20, 30]
activation: relu
dropout: 0.0
