"""The entry points: each composes a config with Hydra and runs one job, or a sweep of them."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory

import hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from cardcp.cli import terminal, tuning
from cardcp.cli.arguments import as_override, key_of, prepare_arguments
from cardcp.cli.config import explain
from cardcp.cli.help import help_text
from cardcp.cli.launch import Launch
from cardcp.cli.signals import Stopped, heeding_signals, stop_on
from cardcp.cli.task import is_first_rank
from cardcp.errors import CardcpError
from cardcp.runs.registry import CONF


def _main(command: str) -> None:
    terminal.tolerate_any_encoding()
    if {"-h", "--help"} & set(sys.argv):
        print(help_text(command))
        return

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and we reword them
    stop_on(signal.SIGTERM, signal.SIGINT)
    launch = Launch(command)
    try:
        arguments = prepare_arguments(_as_sweep([*map(as_override, sys.argv[1:])]))
        tuning.check_installed(arguments)
        with heeding_signals(), _own_sweep_folder(arguments) as arguments:
            sys.argv[1:] = arguments
            hydra.main(str(CONF), "config", version_base="1.3")(launch)()
        if not launch.conclude():
            sys.exit(launch.failure_code)
    except (HydraException, OmegaConfBaseException) as error:
        terminal.complain("Error", explain(error, sys.argv[1:]))
        sys.exit(1)
    except (CardcpError, OSError) as error:
        terminal.complain("Error", error)
        sys.exit(1)
    except ValueError as error:  # Optuna's, for a bad search space or if no trial has finished
        if not launch.planned and "hydra/sweeper" not in map(key_of, sys.argv):
            raise
        launch.conclude()
        terminal.complain("Error in the sweeper", error)
        sys.exit(1)
    except Stopped:
        terminal.complain("Stopped", "run the same command again to go on from here.")
        raise


train = partial(_main, "train")
calibrate = partial(_main, "calibrate")
evaluate = partial(_main, "evaluate")
predict = partial(_main, "predict")
export = partial(_main, "export")


def _as_sweep(arguments: list[str]) -> list[str]:
    """Add -m if a launcher or sweeper is named, or Hydra would train on the login node."""
    modes = {"-m", "--multirun", "-r", "--run", "-c", "--cfg", "-i", "--info"}
    keys = set(map(key_of, arguments))
    implied = keys & {"hydra/launcher", "hydra/sweeper"} and not keys & modes
    return ["-m", *arguments] if implied else arguments


@contextmanager
def _own_sweep_folder(arguments: list[str]) -> Iterator[list[str]]:
    """Under torchrun or srun, give every rank but the first a temporary sweep folder."""
    at = next((i for i, a in enumerate(arguments) if "=" in a and a[0] != "-"), None)
    if is_first_rank() or at is None:
        yield arguments
        return
    with TemporaryDirectory() as scratch:
        yield [*arguments[:at], f"hydra.sweep.dir='{scratch}'", *arguments[at:]]
