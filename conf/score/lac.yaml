# A null is tuned.
_target_: cardcp.conformal.class_scores.LAC
temperature: null
recalibration: null  # temperature, or neighbours
