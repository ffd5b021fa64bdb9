# A null is tuned.
_target_: cardcp.conformal.class_scores.SAPS
temperature: null
penalty: null
recalibration: null  # temperature, or neighbours
