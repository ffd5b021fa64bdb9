_target_: cardcp.conformal.class_scores.APS
