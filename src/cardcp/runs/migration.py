"""Turns what formats 1 and 2 stored into today's format, as it loads. No file is rewritten.

This is the only module that knows of an old format. Each function takes the content of one stored
file, of any format, and returns it with today's keys. Where an old format behaved differently, the
difference becomes an ordinary setting, so that a stored threshold keeps the score it was made for.

`format_version` stays as it was stored, for the functions here that need it later. Whatever needs
torch is imported where it is used, since `cardcp-report` reads runs without torch.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cardcp.errors import CardcpError, warn
from cardcp.runs.settings import CALIBRATION, SAMPLING, Settings, digest, select

if TYPE_CHECKING:
    from torch import Tensor, nn

    from cardcp.data.rows import Rows

# Format 1 kept these tensors on the prior, and not on its link.
LINK = ("temperature", "error_scale", "own_error", "smearing", "bounds")
# Only some models of format 1 had these. The others keep the initial values.
OPTIONAL = ("temperature", "denoiser.error_scale", "prior.link.error_scale")
MARGIN = 0.5  # format 1 bounded f_φ this share of the targets' range beyond each end
ESTIMATORS, ZIP = "prior._extra_state", b"PK\3\4"
CHECKED_ROWS = 1000  # on which a converted estimator must predict as the stored one does


def config(stored: Settings) -> Settings:
    """Convert a run's `config.yaml`."""
    if not _is_old(stored):
        return stored
    return _auto_groups() | {"training": {}, "sources": {}, "launch": None} | stored


def model(stored: Settings, weights_file: Path) -> Settings:
    """Convert `model.json`."""
    found: Settings = _auto_groups() | {"metrics": {}} | stored
    known = found["preprocessing"] = _preprocessing(stored["preprocessing"])
    if _is_old(stored) and known["image"]:
        known["source"] = known["source"] | {"sha256_keys": True}
    if stored["format_version"] == 1:
        if stored["model"]["kind"] == "card":  # several targets had no joint density
            found["denoiser"] = {"kind": "auto", "diagonal": True}
        if not known["classes"]:
            known["extremes"] = _extremes(known["targets"], weights_file)
    return found


def weights(stored: dict[str, Tensor], description: Settings, new: nn.Module) -> dict[str, Tensor]:
    """Convert `weights.safetensors`, given its `model.json` and the model that is to load it."""
    if not _is_old(description):
        return stored
    if ESTIMATORS in stored and (content := stored[ESTIMATORS].numpy().tobytes()).startswith(ZIP):
        return stored | {ESTIMATORS: _estimators(content, new.get_submodule("prior"))}
    own = new.state_dict()
    if description["format_version"] > 1 or "prior.trained" not in own:
        return stored
    moved = {f"prior.{name}": f"prior.link.{name}" for name in LINK}
    kept = {moved.get(k, k): v for k, v in stored.items() if k not in moved or moved[k] in own}
    return {key: own[key] for key in OPTIONAL if key in own} | kept


def estimator(stored: Mapping[str, Any], target_names: list[str]) -> Settings:
    """Convert `estimator.json`. Format 1 kept the labels of X only if they were text."""
    x_labels = stored["columns"] if stored["named"] else None
    return {"x_labels": x_labels, "y_labels": target_names, **stored}


def calibrator(stored: Settings) -> Settings:
    """Convert `calibrator.json`."""
    found = dict(stored)
    if "inputs" in stored:
        found["inputs"] = _outside_outputs(stored["inputs"])
    if stored["format_version"] == 1:
        found["plain_mean"] = True
    # Format 2 hashed the request differently. One that also hashed rows cannot be worked out again.
    if stored["format_version"] == 2 and "request" in stored:
        on_new_rows = "input" in stored and "n_updated" not in stored["fitted"]
        if not on_new_rows:
            found["request"] = digest(select(stored, (*SAMPLING, *CALIBRATION)), 16)
    return found


def calibrator_tensors(stored: dict[str, Tensor], description: Settings) -> dict[str, Tensor]:
    """Convert `calibrator.safetensors`. Format 1's NCP did not round features, so its step is 0."""
    from torch.nn.functional import pad

    from cardcp.conformal.neighbourhoods import WIDEST_IN_DOUBLE

    # Format 2 kept quantiles of the inputs for a warning, which `novelty` has replaced.
    stored = {name: value for name, value in stored.items() if not name.startswith("marginals/")}
    if not _is_old(description) or "grid" in stored or not {"features", "scores"} <= stored.keys():
        return stored
    features = stored["features"]
    features = features.float() if features.shape[1] > WIDEST_IN_DOUBLE else features.double()
    return stored | {"grid": pad(features.mean(0).double(), (0, 1))}


def trained_on(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert `trained_on.safetensors`, which used to hold each row's full hash."""
    from cardcp.data.trained_on import TrainedOn

    if "keys" not in stored:
        return stored
    return vars(TrainedOn.of_keys(stored["keys"], np.zeros(len(stored["keys"]))))


def evaluation_rows(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert a run's `rows.safetensors`. If it lacks training targets, use the test targets."""
    return {"seen": stored["y"], **stored} if "y" in stored else stored


def sweep_record(stored: Settings) -> Settings:
    """Convert the record of a sweep's job."""
    return {"objective": None} | stored


def fingerprint(run: Settings, trained_on_file: Path, train_rows: Rows, found: str) -> str:
    """Return an old run's fingerprint if these are its data, and otherwise the one `found`.

    Old releases read some cells differently, so their fingerprints cannot be made again. The data
    are the run's if every row that it trained on is still a training row.
    """
    from cardcp.runs.tensors import read_tensors

    if not _is_old(run):
        return found
    keys = read_tensors(trained_on_file)["keys"]
    return run["fingerprint"] if len(keys) and np.isin(keys, train_rows.keys()).all() else found


def why_rows_differ(run: Settings, usual: str) -> str:
    """Say why the data's fingerprint is not the run's."""
    return f"{usual}, or its release read them differently" if _is_old(run) else usual


def why_not_resume(run: Settings) -> str | None:
    """Say why an unfinished run's checkpoints cannot be used, if they cannot."""
    return "an earlier release left it half done" if _is_old(run) else None


def warn_of_namesakes(configs: Iterable[Path]) -> None:
    """Warn that a new run is trained, if an earlier release wrote one of these similar configs."""
    for path in configs:
        if os.access(path, os.R_OK) and re.match(rb"format_version: [12]\s", path.read_bytes()):
            warn(
                f"A new run is trained, since an earlier release made {path.parent} with other "
                "defaults or settings. That one is kept, and run= opens it."
            )
            return


def _is_old(stored: Settings) -> bool:
    return bool(stored["format_version"] < 3)


def _auto_groups() -> Settings:
    """Return the config groups that format 1 lacked."""
    return {group: {"kind": "auto"} for group in ("prior", "denoiser", "schedule")}


def _preprocessing(stored: Settings) -> Settings:
    """Convert by the keys that are missing: an old model that is saved again has a new format."""
    source, targets = dict(stored["source"]), stored["targets"]
    dialect = source.get("dialect", source)
    if "separator" in dialect and "zones" not in dialect:
        dialect = dialect | {"zones": "UTC"}
        source = source | {"dialect": dialect} if "dialect" in source else dialect
        if stored["classes"]:  # spellings of a class were not merged
            targets = [target | {"kind": "category"} for target in targets]
    if stored["image"] and "ranges" not in source:  # each was scaled alone, and cut at its centre
        is_imagenet = all(re.fullmatch(r"n\d{8}", str(name)) for name in stored["classes"] or ())
        source |= {"ranges": None, "crop_mode": None, "pretrained_head": is_imagenet}
    if "probabilities" in source:
        source = _outside_outputs(source)
    return stored | {"source": source, "targets": targets}


def _outside_outputs(stored: Settings) -> Settings:
    """Convert the layout of another model's outputs. Format 1 had no names or masked classes."""
    own = {"floor": None, "unit_share": 0.5} if "probabilities" in stored else {"y_names": None}
    return {"names": None, "feature_names": None} | own | stored


def _extremes(targets: list[Settings], weights_file: Path) -> list[list[float]] | None:
    """Recover the range of the training targets from the bounds of f_φ."""
    import torch

    from cardcp.data.target_columns import TargetColumn, units_of
    from cardcp.runs.tensors import read_tensors

    if "prior.bounds" not in (stored := read_tensors(weights_file)):
        return None
    low, high = stored["prior.bounds"].double()
    margin = (high - low) * MARGIN / (1 + 2 * MARGIN)
    units = units_of([TargetColumn(**target) for target in targets], None, whole=False)
    return units.decode(torch.stack([low + margin, high - margin])).T.tolist()


def _estimators(content: bytes, prior: Any) -> Tensor:
    """Return an `EstimatorPrior`'s state, given format 2's: a skops file of its estimators.

    They read encoded inputs and predict encoded targets. Under another scikit-learn they may still
    open, so its version is blamed only if they do not.
    """
    from cardcp.models import estimator_files, portable

    x = np.random.default_rng(0).normal(size=(CHECKED_ROWS, prior.inputs))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            fitted = estimator_files.loads(content, prior.learner.estimator)
            portable.outputs(fitted[0][0], x[:1])
            converted = [[portable.portable(each, x) for each in own] for own in fitted]
    except Exception as error:  # a foreign estimator may raise anything
        estimator_files.check_versions(estimator_files.recorded_versions(content))
        raise CardcpError(f"This model's f_φ does not open: {error}") from error
    places = [[*map(int, getattr(first, "classes_", ()))] for first, *_ in fitted]
    prior.form = replace(prior.form, encoded_x=True, encoded_y=True, places=places)
    prior.fitted = converted if all(map(all, converted)) else fitted
    state: Tensor = prior.get_extra_state()
    return state
