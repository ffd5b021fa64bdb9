"""What Hydra's Optuna sweeper and a wandb sweep's agent need, beyond a job's objective."""

import shlex
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import yaml

from cardcp.errors import CardcpError
from cardcp.runs.sweep_records import Record


def check_installed(arguments: Sequence[str]) -> None:
    wanted = any(argument.startswith("hydra/sweeper=optuna") for argument in arguments)
    if wanted and not find_spec("hydra_plugins.hydra_optuna_sweeper"):
        raise CardcpError("Optuna is not installed. Install cardcp with its extra: cardcp[optuna].")


def best_trial(sweep: Path, records: Sequence[Record]) -> str | None:
    """Name the best trial, if the sweeper has left its choice in the sweep's folder."""
    path = sweep / "optimization_results.yaml"
    results = yaml.safe_load(path.read_text(encoding="utf-8")) if path.exists() else {}
    if "best_value" not in results:
        return None
    value, keys = results["best_value"], results["best_params"].items()
    # A study that is kept in a database may have met its best in an earlier command.
    number = next((record.number for record in records if record.objective == value), "earlier")
    arguments = shlex.join(f"{key}={chosen}" for key, chosen in keys)
    return f"Best trial ({number}), with objective {value:.5g}: {arguments}"


def tell_wandb_agent(objective: float) -> None:
    """Log the objective to the sweep agent's wandb run, whichever logger the job has."""
    import wandb

    with wandb.init(resume="allow", settings=wandb.Settings(silent=True, console="off")) as run:
        run.log({"objective": objective})
