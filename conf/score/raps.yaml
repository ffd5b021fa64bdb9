_target_: cardcp.conformal.class_scores.RAPS
penalty: 0.01
k_reg: 2
