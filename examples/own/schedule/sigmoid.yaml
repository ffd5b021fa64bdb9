_target_: sigmoid.Sigmoid
timesteps: null  # model.diffusion.timesteps
steepness: 3.0
