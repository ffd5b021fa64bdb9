_target_: cardcp.conformal.methods.SplitCP
