_target_: waves.Waves
rows: 1000
