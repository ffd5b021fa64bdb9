"""One invocation of a command: it runs Hydra's jobs, and decides the exit code from them."""

import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from cardcp.cli import terminal, tuning
from cardcp.cli.config import read_job, registry
from cardcp.cli.report import show_tables
from cardcp.cli.status import SweepStatus, close
from cardcp.cli.task import TOO_LOW, Task, is_first_rank
from cardcp.errors import CardcpError
from cardcp.outputs import RefusedOutputError
from cardcp.runs.sweep_records import Record


def job_name(overrides: Sequence[str]) -> str:
    """Return the arguments that make a job, without those that are Hydra's own."""
    return " ".join(each for each in overrides if not re.match(r"[+~]*hydra[./]", each))


class Launch:
    """Hydra's task function. One of Hydra's launchers may call a copy of it in another process.

    Attributes:
        sweep: The folder of its records, if it is a sweep.
        planned: The jobs of the sweep, by number.
        failures: The reason for each job that failed.
    """

    def __init__(self, command: str) -> None:
        self.command, self.id = command, uuid.uuid4().hex[:12]
        self.sweep: Path | None = None
        self.planned: dict[int, Task] = {}
        self.failures: list[str] = []

    @property
    def failure_code(self) -> int:
        """The exit code of a failure: 3 if only `check=true` found low coverage, and else 1."""
        return 3 if set(self.failures) == {TOO_LOW} else 1

    def __call__(self, config: DictConfig) -> float | None:
        """Do a job, and return its objective. For a tuner, None is a failed trial."""
        job = HydraConfig.get()
        if job.mode == RunMode.MULTIRUN and self.sweep is None:  # under another sweeper than ours
            self.sweep = Path(job.runtime.cwd, job.sweep.dir)
        try:
            task = self.task(config, job.job.num if self.sweep else 0)
        except CardcpError as error:  # if raised, Hydra would add a line of its own
            terminal.complain("Error", error)
            self.failures.append(str(error))
            return None
        self.planned[task.record.number] = task
        record = task.run()
        self.failures += [record.reason] * (record.state == "failed")
        if "WANDB_SWEEP_ID" in os.environ and record.objective is not None and is_first_rank():
            tuning.tell_wandb_agent(record.objective)
        return record.objective

    def task(self, config: DictConfig, number: int) -> Task:
        """Return the job that `config` and the current `HydraConfig` describe."""
        job, (settings, named) = HydraConfig.get(), read_job(config)
        if not (self.sweep or settings["run"] or job.job.chdir) and str(job.run.dir) != ".":
            settings["run"], named = str(job.run.dir), [*named, "run"]
        record = Record.of(self.command, settings, number, job_name(job.overrides.task))
        in_experiment = job.runtime.choices.get("experiment") is not None
        return Task(
            self.command, settings, named, self.id, registry(), record, self.sweep, in_experiment
        )

    def conclude(self) -> bool:
        """Show an experiment's tables, what was left undone, and a tuner's best trial.

        Return whether all is well. A tuner expects some of its trials to fail.
        """
        if self.sweep is None or not is_first_rank():
            return not self.failures
        tasks = list(self.planned.values())
        records = [close(task) for task in tasks]
        self.failures = [record.reason for record in records if record.state == "failed"]
        done = [task for task, record in zip(tasks, records, strict=True) if record.state == "done"]
        try:
            for runs in {t.settings["run"] or t.settings["runs"] for t in done if t.in_experiment}:
                show_tables(Path(runs))
        except RefusedOutputError as error:  # only a warning, since the jobs did succeed
            terminal.complain("Warning", f"{error} Those are keys of cardcp-report.")
        finally:
            SweepStatus(tasks).list_undone(records)
        states = {record.state for record in records}
        if states == {"skipped"}:
            terminal.complain("Error", "Every job was skipped. Choose what goes together.")
        if best := tuning.best_trial(self.sweep, records):
            terminal.console().print(best, soft_wrap=True)
        return bool(best) or (bool(done) and "failed" not in states)
