# For small tables: every row trains and calibrates. It trains one more model for each fold.
_target_: cardcp.conformal.cv_plus.CVPlus
folds: 5
