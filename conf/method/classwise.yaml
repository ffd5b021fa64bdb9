_target_: cardcp.conformal.methods.Classwise
