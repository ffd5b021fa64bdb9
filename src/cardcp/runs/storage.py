"""Models and results on disk: JSON and safetensors, so that loading runs no code."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cardcp import files
from cardcp.data.preprocessing import Column, Preprocessing
from cardcp.models.base import Model
from cardcp.randomness import derive_seed
from cardcp.report.findings import Result
from cardcp.runs.calibrators import DESCRIPTION
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.settings import SAMPLING, Settings
from cardcp.runs.tensors import read_tensors, write_tensors


def new_model(settings: Settings, preprocessing: Preprocessing, catalogue: Catalogue) -> Model:
    """Build an untrained model, whose weights depend on the seed alone."""
    backbone = partial(catalogue.build, settings, "backbone")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(settings["seed"], "weights"))
        return catalogue.build(settings, "model", preprocessing, backbone, settings["seed"])


def save_model(folder: Path, model: Model, settings: Settings) -> None:
    """Write `model.json` and `weights.safetensors`. The folder appears whole."""
    description = {key: settings[key] for key in ("model", "backbone", "seed", *SAMPLING)}
    with files.atomic(folder) as scratch:
        description["preprocessing"] = asdict(model.preprocessing)
        files.write_json(
            scratch / "model.json", {"format_version": files.FORMAT_VERSION} | description
        )
        write_tensors(scratch / "weights.safetensors", model.state_dict())


def load_model(folder: Path, catalogue: Catalogue) -> Model:
    path, weights = folder / "model.json", folder / "weights.safetensors"
    description = files.check_version(path, files.read_json(path))
    try:
        stored = description["preprocessing"]
        features, targets = ([Column(**c) for c in stored[key]] for key in ("features", "targets"))
        model = new_model(
            description, Preprocessing(features, targets, stored["classes"]), catalogue
        )
    except (KeyError, TypeError) as error:
        raise files.damaged(path, repr(error)) from error
    try:
        model.load_state_dict(read_tensors(weights))
    except RuntimeError as error:
        raise files.damaged(weights, f"it does not fit {path.name}") from error
    return model.eval()


def save_result(folder: Path, figures: Mapping[str, Any], rows: Mapping[str, Tensor]) -> None:
    """Write the figures of each test row, then `metrics.json`, which marks the work as done."""
    write_tensors(folder / "rows.safetensors", rows)
    files.write_json(folder / "metrics.json", figures)


def load_result(folder: Path, name: str) -> Result:
    rows = {key: value.numpy() for key, value in read_tensors(folder / "rows.safetensors").items()}
    figures = files.read_json(folder / "metrics.json")
    if not figures.get("fell_back"):
        return Result(name, figures, rows)
    return Result(name, figures, rows, files.read_json(folder / DESCRIPTION)["fitted"]["fell_back"])
