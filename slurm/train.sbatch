#!/usr/bin/env bash
# One command on all the tasks of an allocation, requeued until it has finished. From the
# environment that has cardcp:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 \
#     slurm/train.sbatch data=cifar10 trainer=ddp
#
#SBATCH --job-name=cardcp
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the time limit, go back into the queue. SLURM then stops the tasks with
# SIGTERM, and the next start goes on from their last checkpoint.
requeue() {
  if ((${SLURM_RESTART_COUNT:-0} < 20)); then scontrol requeue "$SLURM_JOB_ID"; fi
}
trap requeue USR1

nodes=$SLURM_JOB_NUM_NODES
devices=${SLURM_NTASKS_PER_NODE:-$((${SLURM_NTASKS:-$nodes} / nodes))}

# In the background, since bash runs a trap only between commands.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" cardcp-train "$@" \
  trainer.devices="$devices" trainer.num_nodes="$nodes" &
tasks=$!
while kill -0 $tasks 2>/dev/null; do wait $tasks; done
wait $tasks
