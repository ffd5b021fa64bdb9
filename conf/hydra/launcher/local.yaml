# Several processes on this machine.
_target_: cardcp.cli.local.LocalLauncher
n_jobs: -1  # as many as the cores can hold
