# For several labels a row: the chance of the least likely true label.
_target_: cardcp.conformal.risk.WorstLabel
