# The model's own probabilities or quantiles, with no guarantee.
_target_: cardcp.conformal.methods.Naive
