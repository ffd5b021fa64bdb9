"""Opening what `save` or a command stored."""

import os
from pathlib import Path

from cardcp import files
from cardcp.errors import CardcpError, check_choice
from cardcp.estimators.conformal import ConformalClassifier, ConformalRegressor
from cardcp.runs.calibrators import DESCRIPTION, load_calibrator


def load(
    folder: str | os.PathLike[str], calibration: str | None = None
) -> ConformalClassifier | ConformalRegressor:
    """Open a saved calibrator, or a run of `data=logits`. No stored code is run.

    Args:
        folder: What `save` wrote, or a run folder.
        calibration: The name of one of a run's calibrations, if it has several.
    """
    folder = Path(folder).expanduser()
    if not (folder / DESCRIPTION).exists():
        folder = _calibration_of(folder, calibration)
    method, description = load_calibrator(folder)
    if "inputs" not in description:
        raise CardcpError(
            f"{folder} calibrates a model that cardcp trained, and load opens only calibrators of "
            "other models' outputs. Use cardcp-calibrate and cardcp-evaluate on this run."
        )
    try:
        is_classifier = description["inputs"]["task"] == "classification"
        face = ConformalClassifier if is_classifier else ConformalRegressor
        return face._restored(method, description)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIPTION, repr(error)) from error


def _calibration_of(run: Path, name: str | None) -> Path:
    names = sorted(path.parent.name for path in run.glob(f"calibration/[!.]*/{DESCRIPTION}"))
    if not names:
        raise CardcpError(
            f"There is no calibrator in {run}. Pass a folder that save or a run made."
        )
    if name is None and len(names) > 1:
        raise CardcpError(
            f"{run} has several calibrations. Choose one with calibration=: {', '.join(names)}."
        )
    return run / "calibration" / check_choice("calibration", name or names[0], names)
