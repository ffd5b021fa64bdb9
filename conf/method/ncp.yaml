# Neighborhood Conformal Prediction. A null is tuned.
_target_: cardcp.conformal.ncp.NCP
k: null
bandwidth: null
radius: null
weighting: null  # exponential or ball
exact: true      # false gives the paper's form, which has no guarantee
