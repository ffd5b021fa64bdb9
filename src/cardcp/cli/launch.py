"""Running the jobs of one command, so that a job's failure does not stop the others."""

import gc
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from cardcp.cli import terminal
from cardcp.cli.config import catalogue, read_job
from cardcp.errors import CardcpError


class Launch:
    """One start of `train`, `calibrate` or `evaluate`.

    Attributes:
        failed: Whether any job has failed, and said why.
        experiments: The folders in which an experiment's jobs have put their runs.
    """

    def __init__(self, command: str) -> None:
        self.command, self.id = command, uuid.uuid4().hex[:12]
        self.failed = False
        self.experiments: set[str] = set()

    def job(self, config: DictConfig) -> None:
        job = HydraConfig.get()
        in_sweep = job.mode == RunMode.MULTIRUN
        in_experiment = job.runtime.choices.get("experiment") is not None
        try:
            settings, named = read_job(config)
            # Only now, so that --help and mistyped names do not wait for torch.
            with _spared_from_collection():
                from cardcp.runs.commands import execute
                from cardcp.runs.job import Request

            bar = partial(terminal.bar, transient=in_experiment)
            request = Request(
                settings, named, self.id, in_sweep, catalogue(), bar, explain=terminal.explain
            )
            with terminal.plain_warnings():
                outcome = execute(self.command, request)
        except (CardcpError, OSError) as error:
            self.failed = True
            terminal.complain(
                f"Error in {' '.join(job.overrides.task)}" if in_sweep else "Error", error
            )
            return
        if outcome is None:
            return
        if in_experiment:
            self.experiments.add(settings["run"] or settings["runs"])
        (terminal.show_briefly if in_experiment else terminal.show)(outcome)


@contextmanager
def _spared_from_collection() -> Iterator[None]:
    """Imports make a million objects that live for good. Scanning them again takes seconds."""
    first_job = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first_job:
            gc.freeze()
        gc.enable()
