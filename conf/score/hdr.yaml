# For several targets: each row's own highest-density region, which covers all rows alike.
_target_: cardcp.conformal.number_scores.HighestDensity
