"""One job as picklable data, and how it is run and recorded in any process."""

import gc
import math
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cardcp.cli import terminal
from cardcp.cli.signals import heeding_signals, stop_on
from cardcp.cli.validation import check_arguments
from cardcp.errors import CardcpError, UnsuitableError
from cardcp.imports import without_collection
from cardcp.progress import silent
from cardcp.runs.registry import Registry
from cardcp.runs.settings import SOURCE, TRAINING, Settings, digest, select
from cardcp.runs.sweep_records import Record, State, clear_failures
from cardcp.words import HARDWARE

if TYPE_CHECKING:
    from cardcp.training.hardware import Hardware

LONGEST_REASON = 600
TOO_LOW = (
    "Coverage is lower than chance allows. Recalibrate on recent rows with cardcp-calibrate "
    "input=, and add method=online if labels keep coming. The report says more."
)
OUT_OF_MEMORY = "out of memory|can't allocate memory|bad_alloc"


@dataclass(frozen=True)
class Task:
    """A composed job. It needs no Hydra, and imports torch only when it runs.

    Attributes:
        sweep: The folder of its sweep, if it is in one.
        in_experiment: Whether to print one line, since the experiment ends with its tables.
    """

    command: str
    settings: Settings
    named: list[str]
    launch: str
    registry: Registry
    record: Record
    sweep: Path | None
    in_experiment: bool

    @property
    def run_key(self) -> str:
        """Equal for tasks that share a run folder, and so cannot run at the same time."""
        training = select(self.settings, (*TRAINING, "runs"), SOURCE)
        return self.settings["run"] or digest(training, 16)

    @property
    def ranks(self) -> int | None:
        """The job's number of processes, or None if it uses all devices."""
        devices, nodes = (self.settings["trainer"][key] for key in ("devices", "num_nodes"))
        are_counts = isinstance(devices, int) and isinstance(nodes, int)
        return max(1, devices * nodes) if are_counts else None

    def run(self, *, quiet: bool = False) -> Record:
        """Do the job, and return the record of how it ended.

        Args:
            quiet: Print no bars, results or input errors. Another process reports from the record.
        """
        self.note("running")
        try:
            with heeding_signals():
                objective = self._execute(quiet)
        except Exception as error:
            if self.sweep is None and not isinstance(error, CardcpError | OSError):
                raise
            return self._record_error(error, quiet)
        except BaseException:
            self.note("stopped")
            raise
        if is_first_rank():
            clear_failures(Path(self.settings["runs"]), self.record.key, self.sweep)
        return self.note("done", objective=objective)

    def note(self, state: State, reason: str = "", objective: float | None = None) -> Record:
        record = replace(self.record, state=state, reason=reason, objective=objective)
        if self.sweep is not None and is_first_rank():
            with suppress(OSError):  # on a full disk, the job then counts as vanished
                record.write(self.sweep, state, reason)
        return record

    def _execute(self, quiet: bool) -> float | None:
        check_arguments(self.command, self.settings, self.named)
        # Imported late, so that --help and mistyped names do not wait for torch.
        with _spared_from_collection():
            from cardcp.runs.processes import on_ranks
            from cardcp.training.hardware import Hardware

        keys = {key: value for key, value in self.settings["trainer"].items() if key in HARDWARE}
        return on_ranks(Hardware(**keys), partial(self._work, quiet), self.sweep is not None)

    def _work(self, quiet: bool, hardware: "Hardware") -> float | None:
        """Do one rank's part of the job, and return the objective on the first rank."""
        if hardware.ranks.group:
            stop_on(signal.SIGTERM, signal.SIGINT)
            terminal.tolerate_any_encoding()
        with heeding_signals(), _explaining_lack_of_memory():
            with _spared_from_collection():
                from cardcp.runs.commands import execute
                from cardcp.runs.job import Request, keep_quiet
                from cardcp.runs.predicting import Written

            quiet = quiet or hardware.ranks.rank > 0
            bar = silent if quiet else partial(terminal.bar, transient=self.in_experiment)
            asked = self.settings, self.named, self.launch, self.sweep is not None, self.registry
            request = Request(*asked, bar, explain=keep_quiet if quiet else terminal.explain)
            hushed = warnings.catch_warnings(action="ignore")
            with hushed if hardware.ranks.rank else terminal.plain_warnings():
                if self.command == "export":  # `runs` cannot import the estimator that it needs
                    from cardcp.cli.exporting import export

                    export(request, hardware, quiet)
                    return None
                if (outcome := execute(self.command, request, hardware)) is None:
                    return None
        if isinstance(outcome, Written):
            if not quiet:
                terminal.show_written(outcome)
            return None
        if not quiet:
            terminal.show(outcome, briefly=self.in_experiment)
        if outcome.check_failed:
            raise CardcpError(TOO_LOW)
        objective = outcome.objective
        return float(objective) if objective is not None and math.isfinite(objective) else None

    def _record_error(self, error: Exception, quiet: bool) -> Record:
        if self.sweep is not None and isinstance(error, UnsuitableError):
            return self.note("skipped", reason_for(error))
        if not isinstance(error, CardcpError | OSError):
            traceback.print_exception(error)
        elif self.ranks != 1 and _rank("LOCAL_RANK", "SLURM_LOCALID") > 0:
            # Local rank 0 prints the error. torchrun would kill it first if we exited with 1.
            return self.note("stopped")
        elif not quiet:
            terminal.complain(f"Error in {self.record.job}" if self.sweep else "Error", error)
        return self.note("failed", reason_for(error))


def reason_for(error: BaseException) -> str:
    text = str(error) if isinstance(error, CardcpError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:LONGEST_REASON]


def is_first_rank() -> bool:
    """False in all but one of the processes that torchrun or srun started."""
    return _rank("RANK", "SLURM_PROCID") == 0


def _rank(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdigit()), 0)


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Turn a lack of memory, which torch raises as a RuntimeError, into a clear error."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY, str(error)):
            raise
        raise CardcpError(
            "There is not enough memory. Give the job more, or lower n_samples. Or lower "
            "model.prior.batch_size and model.diffusion.batch_size, with overwrite=true."
        ) from error


@contextmanager
def _spared_from_collection() -> Iterator[None]:
    """Keep the garbage collector from scanning the million objects that imports make."""
    modules = len(sys.modules)
    with without_collection():
        yield
        if len(sys.modules) > modules:
            gc.freeze()
