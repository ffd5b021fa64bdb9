# The model's own word, with no guarantee.
_target_: cardcp.conformal.methods.Naive
