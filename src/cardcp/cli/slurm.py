"""`hydra/launcher=slurm`: a sweep as a job array, with an element for each model.

Hydra's submitit launcher would not cancel the array on Ctrl-C, would show a failed job as
completed, and would wait for ever for a cancelled job on a cluster without accounting.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from shutil import which
from typing import Any

import submitit

from cardcp.cli import terminal
from cardcp.cli.signals import Stopped, stop_on
from cardcp.cli.status import SweepStatus, by_run
from cardcp.cli.task import Task
from cardcp.errors import CardcpError, check_count

# Submitit takes these keys as they are, and all others with the prefix slurm_.
GENERAL = ("name", "timeout_min", "mem_gb", "nodes", "tasks_per_node", "cpus_per_task")
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # seconds between looks at the queue
LAST_LOOKS = 10  # seconds to wait for the jobs' records, which a shared file system may show late


class SlurmLauncher:
    """Takes the keys of submitit's SLURM executor, by the names that Hydra's own plugin uses."""

    def __init__(self, max_num_timeout: int, signal_delay_s: int, **keys: Any) -> None:
        if not which("sbatch"):
            raise CardcpError(
                "This machine has no sbatch. Run the command on a cluster's login node, or use "
                "hydra/launcher=local."
            )
        if keys["tasks_per_node"] == "auto":
            raise CardcpError("SLURM must be told how many GPUs a node needs. Set trainer.devices.")
        for key in ("timeout_min", "nodes", "tasks_per_node"):
            check_count(f"hydra.launcher.{key}", keys[key])
        self.requeues = check_count("hydra.launcher.max_num_timeout", max_num_timeout, least=0)
        check_count("hydra.launcher.signal_delay_s", signal_delay_s)
        # SLURM may signal a minute early, and a job that is signalled as it starts does nothing.
        keys["signal_delay_s"] = min(signal_delay_s, 15 * keys["timeout_min"])
        if cpus := keys.get("cpus_per_task"):  # in SLURM 22.05 and 23.02, srun does not inherit it
            keys["srun_args"] = [f"--cpus-per-task={cpus}", *(keys.get("srun_args") or [])]
        self.keys = {
            k if k in GENERAL else f"slurm_{k}": v for k, v in keys.items() if v is not None
        }

    def run(self, tasks: Sequence[Task]) -> None:
        assert tasks[0].sweep is not None
        groups, logs = by_run(tasks), tasks[0].sweep / "slurm"
        array = self._submit(groups, logs)
        try:
            said = f"SLURM job {array}: {len(tasks)} jobs on {len(groups)} runs. Logs: {logs}"
            terminal.console(stderr=True).print(said, soft_wrap=True)
            _follow(array, SweepStatus(tasks))
        except Stopped:
            subprocess.run(["scancel", array], check=False)
            raise

    def _submit(self, groups: list[list[Task]], logs: Path) -> str:
        try:
            executor = submitit.AutoExecutor(logs, "slurm", slurm_max_num_timeout=self.requeues)
            executor.update_parameters(**self.keys)
            return executor.map_array(Element(), groups)[0].job_id.partition("_")[0]
        except (NameError, ValueError, submitit.core.utils.FailedJobError) as error:
            cause = next(iter(str(error).strip().splitlines()), "sbatch failed")
            raise CardcpError(
                f"The sweep was not submitted: {cause.rstrip('.')}. "
                "Correct the keys under hydra.launcher, which --cfg hydra lists."
            ) from error


class Element(submitit.helpers.Checkpointable):
    """What each rank of an array's element runs. Near the time limit, submitit requeues it."""

    def __call__(self, tasks: list[Task]) -> None:
        terminal.tolerate_any_encoding()
        stop_on(signal.SIGTERM)  # submitit would ignore it, and hold the node until it is killed
        if "failed" in [task.run().state for task in tasks]:
            sys.exit(1)  # or SLURM would show it as completed


def _follow(array: str, status: SweepStatus) -> None:
    """Print each job's end, until the array has left the queue."""
    pause = FIRST_PAUSE
    while _is_queued(array):
        status.announce(status.tasks)
        time.sleep(pause)
        pause = min(1.1 * pause, LONGEST_PAUSE)
    for _ in range(LAST_LOOKS):
        status.announce(status.tasks)
        if len(status.announced) == len(status.tasks):
            return
        time.sleep(1)


def _is_queued(array: str) -> bool:
    """If the controller does not answer, assume that the job is still queued."""
    line = ["squeue", "--noheader", "--all", "--format=%i", f"--jobs={array}"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    return "Invalid job id" not in done.stderr if done.returncode else bool(done.stdout.strip())
