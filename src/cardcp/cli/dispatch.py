"""Writes a record for each job of a sweep, then hands the jobs to the chosen launcher.

`local` and `slurm` are not Hydra's joblib and submitit launchers, because those lose the rest of a
sweep when one job's process dies, and cannot keep the jobs of one model together.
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
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from cardcp.cli import terminal
from cardcp.cli.launch import Launch, job_name
from cardcp.cli.local import LocalLauncher
from cardcp.cli.slurm import SlurmLauncher
from cardcp.cli.status import current
from cardcp.cli.task import Task, reason_for
from cardcp.runs.settings import updated
from cardcp.runs.sweep_records import Record

SPLIT_OR_SEED = r"^(data\.split|seed)=(\d+)$"
OWN = {f"hydra_plugins.cardcp_sweeps.{c.__name__}": c for c in (LocalLauncher, SlurmLauncher)}


class Dispatcher:
    def __init__(
        self, hydra_context: HydraContext, task_function: Launch, config: DictConfig
    ) -> None:
        self.context, self.command, self.config = hydra_context, task_function, config
        self.composed: dict[tuple[str, ...], tuple[Task, str]] = {}

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """Run jobs, numbered from `first`, and return their objectives as Hydra expects them."""
        self.command.sweep = sweep = Path(self.config.hydra.sweep.dir).absolute()
        jobs = [self._compose(overrides, number) for number, overrides in enumerate(batch, first)]
        by_keys = defaultdict(list)  # the launcher's keys differ if trainer.devices is swept
        for task, keys in jobs:
            by_keys[keys].append(task)
        own = OWN.get(self.config.hydra.launcher._target_)
        launchers = {keys: own(**json.loads(keys)) for keys in by_keys} if own else {}
        for task, _ in jobs:
            task.record.write(sweep, "waiting")

        for keys, launcher in launchers.items():
            launcher.run(by_keys[keys])
        if not own:
            self._launch_by_hydra(batch, first)
        self.command.planned |= {task.record.number: task for task, _ in jobs}
        objectives = (current(task).objective for task, _ in jobs)
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=each) for each in objectives]

    def _compose(self, overrides: Sequence[str], number: int) -> tuple[Task, str]:
        """Return a job, and its launcher's keys as JSON.

        Composing takes 0.2 s, so a job is copied from one that differs only in its split or seed.
        """
        counts = {m[1]: int(m[2]) for each in overrides if (m := re.match(SPLIT_OR_SEED, each))}
        rest = tuple(re.sub(SPLIT_OR_SEED, r"\1", each) for each in overrides)
        if rest in self.composed:
            task, keys = self.composed[rest]
            settings = updated(task.settings, counts)
            record = Record.of(task.command, settings, number, job_name(overrides))
            return replace(task, settings=settings, record=record), keys

        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        interpolates = re.search(r"\$\{[^}]*(seed|split|override)", str(config))
        HydraConfig.instance().set_config(config)
        given = cast(dict[str, Any], OmegaConf.to_container(config.hydra.launcher, resolve=True))
        del given["_target_"]
        with open_dict(config):
            del config["hydra"]
        job = self.command.task(config, number), json.dumps(given)
        if not interpolates:
            self.composed[rest] = job
        return job

    def _launch_by_hydra(self, batch: Sequence[Sequence[str]], first: int) -> None:
        launcher = Plugins.instance().instantiate_launcher(self.context, self.command, self.config)
        try:
            for result in launcher.launch(batch, initial_job_idx=first):
                _ = result.return_value  # raises what went wrong outside a task
        except Exception as error:  # the records show which jobs were lost
            terminal.complain("Error in the launcher", reason_for(error))
