# A classifier's outputs: an .npz of logits and labels, and optionally features and classes.
_target_: cardcp.data.logits.Logits
name: null  # reads logits/<name>.npz under data.root, if data.path is not set
test: 0.5
calibration: 1
