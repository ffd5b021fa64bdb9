"""The entry points: each composes a config with Hydra and runs one job, or a sweep of them."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from cardcp.cli import terminal
from cardcp.cli.arguments import prepare_arguments
from cardcp.cli.config import explain
from cardcp.cli.help import help_text
from cardcp.cli.launch import Launch
from cardcp.cli.report import show_table
from cardcp.errors import CardcpError
from cardcp.runs.catalogue import CONF


class Stopped(BaseException):
    """A signal asked us to stop. Lightning would swallow its own, and exit with 0 on SIGTERM."""


def train() -> None:
    _main("train")


def calibrate() -> None:
    _main("calibrate")


def evaluate() -> None:
    _main("evaluate")


def predict() -> None:
    _main("predict")


def _main(command: str) -> None:
    terminal.tolerate_any_encoding()
    if {"-h", "--help"} & set(sys.argv):
        print(help_text(command))
        return

    launch = Launch(command)

    @hydra.main(str(CONF), "config", version_base="1.3")
    def run_jobs(config: DictConfig) -> None:
        launch.job(config)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors for us to word, instead of printing them
    signal.signal(signal.SIGTERM, lambda *_: _stop(signal.SIGTERM))
    signal.signal(signal.SIGINT, lambda *_: _stop(signal.SIGINT))
    try:
        sys.argv[1:] = prepare_arguments(sys.argv[1:])
        run_jobs()
        for runs in sorted(launch.experiments):
            show_table(Path(runs))
        if launch.failed:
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


def _stop(number: int) -> NoReturn:
    raise Stopped(number)
