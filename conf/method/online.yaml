# For rows that arrive in time. New labels move the threshold, so that long-run coverage holds.
_target_: cardcp.conformal.online.Online
step: 0.005  # how far a miss pushes the threshold
window: 300  # the threshold is a quantile of this many of the latest scores
delay: null  # how many rows before each batch still lacked labels when it was predicted
