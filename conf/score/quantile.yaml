_target_: cardcp.conformal.number_scores.Quantile
one_sided: null  # false keeps equal tails where many targets lie on a bound
