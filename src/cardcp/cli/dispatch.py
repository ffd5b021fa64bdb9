"""From a sweeper's batch of jobs to its launcher, by way of a record of every job.

Hydra's own launchers lose the rest of a sweep when one job's process dies, and cannot keep the jobs
of one model together. So `local` and `slurm` are ours: they take finished `Task`s, not overrides.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from cardcp.cli import terminal
from cardcp.cli.launch import Launch, job_name
from cardcp.cli.local import LocalLauncher
from cardcp.cli.slurm import SlurmLauncher
from cardcp.cli.status import current
from cardcp.cli.task import Task, reason_for
from cardcp.runs.settings import updated
from cardcp.runs.sweep_records import Record

COUNT = r"(data\.split|seed)=(\d+)"


class Dispatcher(Launcher):
    """Plans a batch of jobs, and hands it to the launcher that the user chose."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        assert isinstance(task_function, Launch)
        self.start, self.context, self.config = task_function, hydra_context, config
        self.composed: dict[tuple[str, ...], tuple[Task, dict[str, Any]]] = {}

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        self.start.sweep = sweep = Path(self.config.hydra.sweep.dir).absolute()
        jobs = [self._plan(each, i) for i, each in enumerate(job_overrides, initial_job_idx)]
        by_launcher = defaultdict(list)  # a swept trainer.devices asks for different resources
        for task, keys in jobs:
            by_launcher[json.dumps(keys)].append(task)
        launchers = [
            (_own_launcher(json.loads(keys)), tasks) for keys, tasks in by_launcher.items()
        ]
        for task, _ in jobs:
            task.record.write(sweep, "waiting")

        if all(launcher for launcher, _ in launchers):
            for launcher, tasks in launchers:
                launcher.run(tasks)
        else:
            self._launch_by_hydra(job_overrides, initial_job_idx)
        self.start.planned |= {task.record.number: task for task, _ in jobs}
        objectives = (current(task).objective for task, _ in jobs)
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=each) for each in objectives]

    def _plan(self, overrides: Sequence[str], number: int) -> tuple[Task, dict[str, Any]]:
        """Return a job, and the keys of its launcher.

        Hydra takes a fifth of a second for each, so a further split or seed is only filled in.
        """
        counts = {m[1]: int(m[2]) for each in overrides if (m := re.fullmatch(COUNT, each))}
        rest = tuple(re.sub(f"^{COUNT}$", r"\1", each) for each in overrides)
        if rest in self.composed:
            task, keys = self.composed[rest]
            settings = updated(task.settings, counts)
            record = Record.of(task.command, settings, number, job_name(overrides))
            return replace(task, settings=settings, record=record), keys

        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        refers_to_count = re.search(
            r"\$\{[^}]*(seed|split|override)", str(OmegaConf.to_container(config))
        )
        keys = cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True))
        HydraConfig.instance().set_config(config)
        with open_dict(config):
            del config["hydra"]
        job = self.start.task(config, number), keys
        if not refers_to_count:
            self.composed[rest] = job
        return job

    def _launch_by_hydra(self, job_overrides: Sequence[Sequence[str]], first: int) -> None:
        if jobs := self.config.hydra.launcher.get("n_jobs"):
            from joblib import effective_n_jobs

            self.start.workers = min(effective_n_jobs(jobs), len(job_overrides))
        launcher = Plugins.instance().instantiate_launcher(self.context, self.start, self.config)
        try:
            for result in launcher.launch(job_overrides, initial_job_idx=first):
                _ = result.return_value  # raises what went wrong outside a task
        except Exception as error:  # the records tell which jobs it cost
            terminal.complain("Error in the launcher", reason_for(error))


def _own_launcher(keys: dict[str, Any]) -> Any:
    """Return `local` or `slurm`, or None for one of Hydra's."""
    module, _, name = keys.pop("_target_").rpartition(".")
    ours = {"LocalLauncher": LocalLauncher, "SlurmLauncher": SlurmLauncher}
    return ours[name](**keys) if "cardcp" in module else None
