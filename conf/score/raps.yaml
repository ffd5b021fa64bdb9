# A null is tuned.
_target_: cardcp.conformal.class_scores.RAPS
temperature: null
penalty: null
k_reg: null
recalibration: null  # temperature, or neighbours
