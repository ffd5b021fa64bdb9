# A null is tuned.
_target_: cardcp.conformal.class_scores.APS
temperature: null
recalibration: null  # temperature, or neighbours
