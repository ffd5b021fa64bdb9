_target_: cardcp.conformal.number_scores.Density
