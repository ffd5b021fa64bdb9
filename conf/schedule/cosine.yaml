_target_: cardcp.diffusion.schedule.Schedule.cosine
timesteps: null  # model.diffusion.timesteps
