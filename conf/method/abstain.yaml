# For classes: answer only where the error among the answers is at most alpha.
_target_: cardcp.conformal.abstain.Abstain
delta: 0.1  # the chance that this promise fails
