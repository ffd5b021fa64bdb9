# The CARD paper's f_φ. A null dropout takes the paper's value for the data set.
_target_: cardcp.networks.mlp.MLP
widths: [100, 50]
activation: leaky_relu
dropout: null
