"""A calibrator on disk: `calibrator.json` and `calibrator.safetensors`. It needs no Lightning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cardcp import files
from cardcp.conformal.builtin import METHODS, SCORES
from cardcp.conformal.methods import Method
from cardcp.errors import check_choice
from cardcp.runs.tensors import read_tensors, write_tensors

DESCRIPTION, TENSORS = "calibrator.json", "calibrator.safetensors"


def save_calibrator(folder: Path, method: Method, description: Mapping[str, Any]) -> None:
    """Write a calibrated method. The `description` holds its method's and score's kinds."""
    write_tensors(folder / TENSORS, method.state)
    content = {"format_version": files.FORMAT_VERSION, **description, "fitted": method.fitted()}
    files.write_json(folder / DESCRIPTION, content)


def load_calibrator(folder: Path) -> tuple[Method, dict[str, Any]]:
    """Return the calibrated method, and its description."""
    path = folder / DESCRIPTION
    description = files.check_version(path, files.read_json(path))
    try:
        fitted = description["fitted"]
        score = SCORES[check_choice("score", description["score"]["kind"], SCORES)]
        kind = METHODS[check_choice("method", description["method"]["kind"], METHODS)]
        method = kind(score(**fitted["score"]), fitted["seed"], **fitted["method"])
        method.n_level, method.fell_back = fitted["n_level"], fitted["fell_back"]
    except (KeyError, TypeError) as error:
        raise files.damaged(path, repr(error)) from error
    method.state = read_tensors(folder / TENSORS)
    return method, description
