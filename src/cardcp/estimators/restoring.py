"""The estimator for a model that `save` or a command stored."""

from pathlib import Path

from cardcp.estimators.base import CardEstimator
from cardcp.estimators.classifier import CARDClassifier
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.regressor import CARDRegressor
from cardcp.runs.pipeline import Pipeline
from cardcp.runs.registry import Registry


def restored(folder: Path, calibration: str | None, registry: Registry) -> CardEstimator:
    pipeline = Pipeline.open(folder, calibration, registry)
    cls = CARDRegressor if pipeline.target.continuous else CARDClassifier
    fitted, arguments = Fitted.open(pipeline, folder)
    return cls(**arguments)._keep(fitted)
