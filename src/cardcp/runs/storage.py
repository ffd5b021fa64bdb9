"""Models and results on disk: JSON and safetensors, so that loading runs no code."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from cardcp import files
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.series.layout import Layout
from cardcp.diffusion.schedule import Schedule
from cardcp.models.base import Model
from cardcp.models.card import Card
from cardcp.report.run_results import Result
from cardcp.runs import by_hand, migration
from cardcp.runs.building import new_model
from cardcp.runs.calibrators import DESCRIPTION
from cardcp.runs.registry import Registry
from cardcp.runs.settings import MODEL, SAMPLING, Settings
from cardcp.runs.tensors import read_tensors, write_tensors

DESCRIBED, WEIGHTS = "model.json", "weights.safetensors"
OWN_SCHEDULE = "alpha_bar"  # stored among the weights, so that it opens without its class
PREPROCESSING: dict[str, type[Preprocessing]] = {"forecast": Layout}  # subclasses, by `kind`


def save_model(folder: Path, model: Model, settings: Settings) -> None:
    """Write `model.json` and `weights.safetensors`. The folder appears whole."""
    description = {key: settings[key] for key in (*MODEL, *SAMPLING)}
    if "loss" in (prior := description["model"].get("prior", {})):  # predicting needs none
        description["model"] = description["model"] | {"prior": prior | {"loss": None}}
    description["preprocessing"] = asdict(model.preprocessing)
    description["metrics"] = model.validation_metrics
    weights, schedule = model.state_dict(), settings["schedule"]["kind"]
    if isinstance(model, Card) and not Registry().has_file("schedule", schedule):
        weights[OWN_SCHEDULE] = model.denoiser.schedule.alpha_bar
    with files.atomic(folder) as scratch:
        content = {"format_version": files.FORMAT_VERSION} | description
        files.write_json(scratch / DESCRIBED, content)
        write_tensors(scratch / WEIGHTS, weights)


def read_description(folder: Path) -> dict[str, Any]:
    """Return the content of `model.json`."""
    stored = files.check_version(folder / DESCRIBED, files.read_json(folder / DESCRIBED))
    try:
        return migration.model(stored, folder / WEIGHTS)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error


def read_preprocessing(folder: Path) -> Preprocessing:
    try:
        stored = read_description(folder)["preprocessing"]
        return PREPROCESSING.get(stored.get("kind"), Preprocessing).restored(stored)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error


def read_weights(folder: Path, model: Model) -> dict[str, Tensor]:
    """Return the stored weights, in the form that `model` loads."""
    return migration.weights(read_tensors(folder / WEIGHTS), read_description(folder), model)


def load_model(folder: Path, registry: Registry) -> Model:
    """Open what `save_model` wrote, in evaluation mode."""
    description, known = read_description(folder), read_preprocessing(folder)
    weights = read_tensors(folder / WEIGHTS)
    if OWN_SCHEDULE in weights and description["schedule"]["kind"] != "auto":
        own = {"schedule": Schedule(weights.pop(OWN_SCHEDULE))}
        registry = replace(registry, supplied={**registry.supplied, **own})
    try:
        build = by_hand.rebuilt if description["model"]["kind"] == by_hand.KIND else new_model
        model = build(description, known, registry)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error
    try:
        model.load_state_dict(migration.weights(weights, description, model))
    except RuntimeError as error:
        raise files.damaged(folder / WEIGHTS, f"it does not fit {DESCRIBED}") from error
    model.validation_metrics = description["metrics"]
    return model.eval()


def save_result(folder: Path, metrics: Mapping[str, Any], rows: Mapping[str, Tensor]) -> None:
    """Write the metrics of each test row, then `metrics.json`, which marks the work as done."""
    write_tensors(folder / "rows.safetensors", rows)
    files.write_json(folder / "metrics.json", metrics)


def load_result(folder: Path, name: str) -> Result:
    rows = {key: value.numpy() for key, value in read_tensors(folder / "rows.safetensors").items()}
    metrics = files.read_json(folder / "metrics.json")
    if not metrics.get("fell_back") or not (folder / DESCRIPTION).exists():
        return Result(name, metrics, rows)
    return Result(name, metrics, rows, files.read_json(folder / DESCRIPTION)["fitted"]["fell_back"])
