# Several processes on this machine.
_target_: hydra_plugins.cardcp_sweeps.LocalLauncher
n_jobs: -1  # as many as the cores and GPUs can hold
