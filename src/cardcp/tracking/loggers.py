"""A job's Lightning loggers. They get its settings, the curves of every stage, and its results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from cardcp.errors import UnsuitableError
from cardcp.report.run_results import RunResults
from cardcp.tracking.csv_files import CurvesLogger


@dataclass(frozen=True)
class JobInfo:
    """Which job is being logged.

    Attributes:
        run: The run's folder.
        settings: The job's resolved settings.
        launch: Shared by the jobs of a sweep, and by no others.
        command: `train`, `calibrate` or `evaluate`.
        name: Tells the jobs of one run apart: that of the calibration or evaluation asked for.
    """

    run: Path
    settings: Mapping[str, Any]
    launch: str
    command: str
    name: str


class JobLogger:
    """Hooks for a `Logger` that follows a whole job. Lightning's own know of one Trainer alone."""

    def start_job(self, job: JobInfo) -> None: ...

    def start_training(self, curves: Path) -> None:
        """The folder has the curves so far, if training is being resumed."""

    def log_results(self, run_results: RunResults, metrics: Mapping[str, Any]) -> None: ...

    def end_job(self, status: str, error: Exception | None) -> None:
        """The status is `done`, `failed`, `skipped` or `stopped`."""


@dataclass(frozen=True)
class Loggers:
    """They exist on a job's first rank alone."""

    job: JobInfo
    each: Sequence[Logger]

    @contextmanager
    def running(self) -> Iterator["Loggers"]:
        status, reason = "done", None
        try:
            for logger in self._following:
                logger.start_job(self.job)
            yield self
        except BaseException as error:
            status = "skipped" if isinstance(error, UnsuitableError) else "failed"
            status, reason = (status, error) if isinstance(error, Exception) else ("stopped", None)
            raise
        finally:
            for logger in self._following:
                logger.end_job(status, reason)

    def for_training(self, curves: Path) -> list[Logger]:
        for logger in self._following:
            logger.start_training(curves)
        return [*self.each, CurvesLogger(curves)]

    def log_results(self, run_results: RunResults) -> None:
        """A job's own calibration has plain keys, so that a sweep's jobs share their columns."""
        metrics: dict[str, Any] = {}
        for result in run_results.calibrations:
            prefix = f"{result.name}/" if self.job.command == "evaluate" else ""
            metrics |= {prefix + key: value for key, value in result.metrics.items()}
        metrics |= run_results.evaluations[0].metrics
        for logger in self.each:
            if isinstance(logger, JobLogger):
                logger.log_results(run_results, metrics)
                continue
            logger.log_hyperparams(dict(self.job.settings))
            logger.log_metrics(
                {k: float(v) for k, v in metrics.items() if isinstance(v, int | float)}
            )
            logger.save()
            logger.finalize("success")

    @property
    def _following(self) -> list[JobLogger]:
        return [logger for logger in self.each if isinstance(logger, JobLogger)]
