# Hydra's grid, with a record of each job.
_target_: hydra_plugins.cardcp_sweeps.Sweeper
max_batch_size: null
params: null
