_target_: gated.Gated
width: 32
