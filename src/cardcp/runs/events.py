"""Probabilities of events: a predictor's P(Y ≤ y), calibrated where its calibration allows."""

from typing import Any

from torch import Tensor

from cardcp.conformal.predictive import calibrated_cdf, own_cdf
from cardcp.errors import CardcpError, warn
from cardcp.runs.predictor import Predictor


def check_cdf(predictor: Predictor, asked: str) -> None:
    """Refuse a model that has no CDF, and warn if the calibration does not calibrate it."""
    if predictor.target.task != "regression" or predictor.target.outputs > 1:
        raise CardcpError(f"{asked} is for a regression with one target. Leave it out.")
    if predictor.method and predictor.method.pit:
        return
    if not predictor.model.gives_distribution:
        raise CardcpError(
            f"This model predicts only points, so {asked} needs calibration rows. Calibrate "
            "with method=cp, or use model=card."
        )
    if predictor.method:
        warn(
            f"This calibration does not cover {asked}, which is the model's own. To calibrate "
            "it, calibrate again with method=cp, ncp or cv_plus, and no weights or shift."
        )


def cdf(predictor: Predictor, prediction: Any, y: Tensor) -> Tensor:
    """Return P(Y ≤ y), shape (n,), for `y` of shape (n, 1). Each segment has its own correction."""
    own, method = own_cdf(prediction, y), predictor.method
    if method is None or (values := method.pit.get("values")) is None:
        return own
    if not is_by_segment(predictor):
        return calibrated_cdf(own, values)
    known = dict(zip(method.segments, values.split(method.pit["counts"].tolist()), strict=True))
    for name, rows in prediction.segments.members().items():
        pit = known[name] if name in known else values.sort().values
        own[rows] = calibrated_cdf(own[rows], pit)
    return own


def is_by_segment(predictor: Predictor) -> bool:
    return predictor.method is not None and "counts" in predictor.method.pit
