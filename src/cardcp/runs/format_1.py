"""Reading what format 1 stored."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cardcp.data.preprocessing import Preprocessing
from cardcp.models.prior import Prior
from cardcp.prediction import Prediction
from cardcp.runs.settings import Settings
from cardcp.targets.regression import MARGIN

LINK = ("temperature", "error_scale", "own_error", "smearing", "bounds")  # were the prior's own
ADDED = ("temperature", "denoiser.error_scale", "prior.link.error_scale")  # only some had them


def settings(stored: Settings) -> Settings:
    """Return a model's or a run's settings, so that they build the model that they built then."""
    if stored["format_version"] == 1 and stored["model"]["kind"] == "card":
        return stored | {"denoiser": {"kind": "auto", "diagonal": True}}
    return stored


def weights(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return them under today's names."""
    if not isinstance(getattr(model, "prior", None), Prior):
        return stored
    own, moved = model.state_dict(), {f"prior.{name}": f"prior.link.{name}" for name in LINK}
    kept = {moved.get(k, k): v for k, v in stored.items() if k not in moved or moved[k] in own}
    return {key: own[key] for key in ADDED if key in own} | kept


def with_extremes(preprocessing: Preprocessing, stored: dict[str, Tensor]) -> Preprocessing:
    """The range of the training targets shows in the bounds that f_φ was given."""
    if preprocessing.classes or "prior.bounds" not in stored:
        return preprocessing
    low, high = stored["prior.bounds"].double()
    margin = (high - low) * MARGIN / (1 + 2 * MARGIN)
    extremes = preprocessing.units.decode(torch.stack([low + margin, high - margin]))
    return replace(preprocessing, extremes=extremes.T.tolist())


def as_calibrated(prediction: Any, calibration: Settings) -> Prediction:
    """A score was calibrated around the distribution's plain mean, so it must keep reading it."""
    if calibration.get("format_version") == 1 and getattr(prediction, "distribution", None):
        return replace(prediction, mean=prediction.distribution.mean)
    return prediction
