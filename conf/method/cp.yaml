_target_: cardcp.conformal.split.SplitCP
