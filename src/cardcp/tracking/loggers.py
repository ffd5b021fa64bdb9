"""A job's Lightning loggers. They get its settings, the curves of every stage, and its results."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from cardcp.report.run_results import RunResults
from cardcp.tracking.csv_files import CurvesLogger
from cardcp.tracking.wandb_runs import JobInfo as JobInfo
from cardcp.tracking.wandb_runs import WandbRun


class Loggers:
    """The loggers of one job. They exist on its first rank alone."""

    def __init__(self, job: JobInfo, loggers: Sequence[Logger]) -> None:
        self.job, self.loggers = job, loggers
        self.wandb_runs = [WandbRun(job, each) for each in loggers if isinstance(each, WandbLogger)]

    @contextmanager
    def running(self) -> Iterator["Loggers"]:
        with ExitStack() as stack:
            for run in self.wandb_runs:
                stack.enter_context(run.running())
            yield self

    def for_training(self, curves: Path) -> list[Logger]:
        """Return the Trainers' loggers. `curves` is the folder of the stages' CSV files."""
        for run in self.wandb_runs:
            run.start_training(curves)
        return [*self.loggers, CurvesLogger(curves)]

    def log_results(self, run_results: RunResults) -> None:
        """Log the final metrics. `evaluate` prefixes each calibration's with its name."""
        metrics: dict[str, Any] = {}
        for result in run_results.calibrations:
            prefix = f"{result.name}/" if self.job.command == "evaluate" else ""
            metrics |= {prefix + key: value for key, value in result.metrics.items()}
        metrics |= run_results.evaluations[0].metrics
        numbers = {key: float(v) for key, v in metrics.items() if isinstance(v, int | float)}
        for run in self.wandb_runs:
            run.log_results(run_results, metrics)
        for logger in self.loggers:
            if not isinstance(logger, WandbLogger):
                logger.log_hyperparams(dict(self.job.settings))
                logger.log_metrics(numbers)
                logger.save()
                logger.finalize("success")
