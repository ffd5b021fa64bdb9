"""Opening what `save` or a command stored."""

import os
from pathlib import Path
from typing import Any

from cardcp import files
from cardcp.errors import CardcpError, warn
from cardcp.estimators.conformal import ConformalClassifier, ConformalRegressor
from cardcp.imports import without_collection
from cardcp.runs.calibrators import DESCRIPTION, chosen_calibration, is_calibration, load_calibrator
from cardcp.runs.registry import Registry


def load(
    folder: str | os.PathLike[str],
    calibration: str | None = None,
    *,
    model_class: type | None = None,
    backbone_class: type | None = None,
    score_class: type | None = None,
    method_class: type | None = None,
    denoiser_class: type | None = None,
    prior_class: Any = None,
) -> Any:
    """Return the estimator or the calibrator that a folder holds. No stored code is run.

    Args:
        folder: What `save` wrote, or a run folder.
        calibration: The name of one of a run's calibrations, or `latest`. By default, the first
            that was made on its newest rows. The result's `calibration_` names the one it has.
        model_class: That of the run's model, if it is not one of cardcp's. Nothing that a file
            names is imported. Likewise the other classes. A backbone, denoiser or prior may also be
            an object like the one that was trained. A schedule is stored whole, and needs none.
    """
    given = {"model": model_class, "backbone": backbone_class, "score": score_class}
    given |= {"method": method_class, "denoiser": denoiser_class, "prior": prior_class}
    registry = Registry(supplied={group: cls for group, cls in given.items() if cls is not None})
    return opened(Path(folder).expanduser(), calibration, registry)


def opened(folder: Path, calibration: str | None, registry: Registry) -> Any:
    chosen = folder if is_calibration(folder) else chosen_calibration(folder, calibration)
    if chosen is not None:
        method, description = load_calibrator(chosen, registry)
        if "inputs" in description:  # it calibrates someone else's model
            try:
                is_classifier = description["inputs"]["task"] == "classification"
                face = ConformalClassifier if is_classifier else ConformalRegressor
                return face._restored(method, description)
            except (KeyError, TypeError) as error:
                raise files.damaged(chosen / DESCRIPTION, repr(error)) from error
    if not (files.standing(folder) / "model").is_dir():
        raise CardcpError(
            f"There is no model or calibrator in {folder}. Pass a folder that save or a run made."
        )
    with without_collection():
        from cardcp.estimators.restoring import restored  # a calibrator needs no scikit-learn

    estimator = restored(files.standing(folder), chosen.name if chosen else None, registry)
    if chosen is None:
        warn(f"{folder} has no calibration, so nothing is guaranteed until you call calibrate.")
    return estimator
