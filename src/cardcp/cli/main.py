"""The entry points: each composes a config with Hydra and runs one job, or a sweep of them."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from cardcp.cli import terminal
from cardcp.cli.arguments import prepare_arguments
from cardcp.cli.config import CONF, catalogue, explain, read_job
from cardcp.cli.help import help_text
from cardcp.cli.report import show_table
from cardcp.errors import CardcpError, check_count


class JobFailedError(Exception):
    """A job has said why it failed. Hydra runs the rest of a sweep, and then raises this."""


class Stopped(BaseException):
    """A signal asked us to stop. Lightning would swallow its own, and exit with 0 on SIGTERM."""


def train() -> None:
    _main("train")


def calibrate() -> None:
    _main("calibrate")


def evaluate() -> None:
    _main("evaluate")


def _main(command: str) -> None:
    terminal.tolerate_any_encoding()
    if {"-h", "--help"} & set(sys.argv):
        print(help_text(command))
        return

    experiments: set[str] = set()  # where an experiment's jobs put their runs

    @hydra.main(str(CONF), "config", version_base="1.3")
    def launch(config: DictConfig) -> None:
        in_experiment = HydraConfig.get().runtime.choices.get("experiment") is not None
        _job(command, config, brief=in_experiment)
        if in_experiment:
            experiments.add(config.run or config.runs)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors for us to word, instead of printing them
    signal.signal(signal.SIGTERM, lambda *_: _stop(signal.SIGTERM))
    signal.signal(signal.SIGINT, lambda *_: _stop(signal.SIGINT))
    try:
        sys.argv[1:] = prepare_arguments(sys.argv[1:])
        failed = False
        try:
            launch()
        except JobFailedError:
            failed = True
        for runs in sorted(experiments):
            show_table(Path(runs))
        if failed:
            sys.exit(1)
    except (HydraException, OmegaConfBaseException) as error:
        terminal.complain("Error", explain(error, sys.argv[1:]))
        sys.exit(1)
    except (CardcpError, OSError) as error:
        terminal.complain("Error", error)
        sys.exit(1)
    except Stopped as stopped:
        terminal.complain("Stopped", "run the same command again to go on from here.")
        sys.exit(128 + stopped.args[0])


def _job(command: str, config: DictConfig, brief: bool) -> None:
    try:
        settings, named = read_job(config)
        # Only now, so that --help and mistyped names do not wait for torch.
        with _spared_from_collection():
            import torch

            from cardcp.runs import stages
            from cardcp.runs.job import Request

        torch.set_num_threads(check_count("trainer.threads", settings["trainer"]["threads"]))
        request = Request(settings, named, catalogue, partial(terminal.bar, transient=brief))
        with terminal.plain_warnings():
            outcome = getattr(stages, command)(request)
    except (CardcpError, OSError) as error:
        job = HydraConfig.get()
        which = f" in {' '.join(job.overrides.task)}" if job.mode == RunMode.MULTIRUN else ""
        terminal.complain(f"Error{which}", error)
        raise JobFailedError from error
    (terminal.show_briefly if brief else terminal.show)(outcome)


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


def _stop(number: int) -> NoReturn:
    raise Stopped(number)
