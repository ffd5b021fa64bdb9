# The CARD paper's.
_target_: cardcp.diffusion.schedule.Schedule.linear
timesteps: null  # model.diffusion.timesteps
beta_start: 0.0001
beta_end: null   # 0.02
