_target_: pac.Pac
delta: 0.1
