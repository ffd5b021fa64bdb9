"""Models and results on disk: JSON and safetensors, so that loading runs no code."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cardcp import files
from cardcp.data.preprocessing import Preprocessing
from cardcp.models.backbones import Started
from cardcp.models.base import Model
from cardcp.randomness import derive_seed
from cardcp.report.findings import Result
from cardcp.runs.calibrators import DESCRIPTION
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.settings import SAMPLING, Settings
from cardcp.runs.tensors import read_tensors, write_tensors

MODEL, WEIGHTS = "model.json", "weights.safetensors"


def new_model(settings: Settings, preprocessing: Preprocessing, catalogue: Catalogue) -> Model:
    """Build an untrained model, whose weights depend on the seed alone."""
    backbone: Any = partial(catalogue.build, settings, "backbone")
    if preprocessing.image:
        keys = dict(settings["backbone"])
        backbone = partial(Started, catalogue.cls("backbone", keys.pop("kind")), **keys)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(settings["seed"], "weights"))
        return catalogue.build(settings, "model", preprocessing, backbone, settings["seed"])


def save_model(folder: Path, model: Model, settings: Settings) -> None:
    """Write `model.json` and `weights.safetensors`. The folder appears whole."""
    description = {key: settings[key] for key in ("model", "backbone", "seed", *SAMPLING)}
    description["preprocessing"] = asdict(model.preprocessing)
    with files.atomic(folder) as scratch:
        files.write_json(scratch / MODEL, {"format_version": files.FORMAT_VERSION} | description)
        write_tensors(scratch / WEIGHTS, model.state_dict())


def read_description(folder: Path) -> dict[str, Any]:
    return files.check_version(folder / MODEL, files.read_json(folder / MODEL))


def read_preprocessing(folder: Path) -> Preprocessing:
    try:
        return Preprocessing.restored(read_description(folder)["preprocessing"])
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / MODEL, repr(error)) from error


def load_model(folder: Path, catalogue: Catalogue) -> Model:
    try:
        model = new_model(read_description(folder), read_preprocessing(folder), catalogue)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / MODEL, repr(error)) from error
    try:
        model.load_state_dict(read_tensors(folder / WEIGHTS))
    except RuntimeError as error:
        raise files.damaged(folder / WEIGHTS, f"it does not fit {MODEL}") from error
    return model.eval()


def save_result(folder: Path, figures: Mapping[str, Any], rows: Mapping[str, Tensor]) -> None:
    """Write the figures of each test row, then `metrics.json`, which marks the work as done."""
    write_tensors(folder / "rows.safetensors", rows)
    files.write_json(folder / "metrics.json", figures)


def load_result(folder: Path, name: str) -> Result:
    rows = {key: value.numpy() for key, value in read_tensors(folder / "rows.safetensors").items()}
    figures = files.read_json(folder / "metrics.json")
    if not figures.get("fell_back") or not (folder / DESCRIPTION).exists():
        return Result(name, figures, rows)
    return Result(name, figures, rows, files.read_json(folder / DESCRIPTION)["fitted"]["fell_back"])
