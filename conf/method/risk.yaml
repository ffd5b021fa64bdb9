# For several labels a row: sets that miss at most alpha of the true labels, on average.
_target_: cardcp.conformal.risk.RiskControl
