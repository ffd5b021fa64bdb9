# A SLURM job array, by submitit. A null leaves the choice to the cluster.
_target_: hydra_plugins.cardcp_sweeps.SlurmLauncher
name: cardcp
partition: null
account: null
qos: null
constraint: null
exclude: null

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
cpus_per_task: 1
gpus_per_node: null
gres: null
mem_gb: null               # of each node
array_parallelism: 256     # the most elements that run at once

timeout_min: 60
signal_delay_s: 120        # an element is requeued this long before its time limit,
max_num_timeout: 20        # at most this many times

setup: null                # a list of shell lines to run first
srun_args: [--kill-on-bad-exit]
additional_parameters: {requeue: true}  # any other options of sbatch
