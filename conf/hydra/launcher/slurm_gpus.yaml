# A task for each GPU, on one node or several:
#   hydra/launcher=slurm_gpus trainer=ddp trainer.devices=4 trainer.num_nodes=2
defaults:
  - slurm
  - _self_

gpus_per_node: ${trainer.devices}
cpus_per_task: 8  # they decode images
timeout_min: 240
