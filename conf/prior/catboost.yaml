# CatBoost's trees, from the extra `catboost`. +prior.<name> adds any other of its parameters.
_target_: cardcp.models.boosting.catboost
iterations: 500
