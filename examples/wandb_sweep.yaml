# A wandb sweep: `wandb sweep examples/wandb_sweep.yaml`, then the `wandb agent` line that it prints.
command: [cardcp-train, data=concrete, logger=wandb, "${args}"]
method: bayes
run_cap: 20
metric: {name: objective, goal: minimize}
parameters:  # any of cardcp's keys, by its dotted name
  model.prior.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  model.prior.weight_decay: {distribution: log_uniform_values, min: 0.001, max: 0.3}
  model.diffusion.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
