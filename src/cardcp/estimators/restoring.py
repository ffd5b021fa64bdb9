"""The estimator or the predictor that `save` or a command stored."""

from pathlib import Path

from cardcp.estimators.classifier import CARDClassifier
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.forecaster import CARDForecaster
from cardcp.estimators.regressor import CARDRegressor
from cardcp.estimators.trainable import Trainable
from cardcp.runs.opening import open_predictor
from cardcp.runs.predictor import PREDICTOR, Predictor
from cardcp.runs.registry import Registry


def restored(folder: Path, calibration: str | None, given: Registry) -> Trainable | Predictor:
    predictor = open_predictor(folder, calibration, given)
    if (folder / PREDICTOR).exists():
        return predictor
    if predictor.target.task == "forecast":
        return CARDForecaster._restored(predictor, folder, given.supplied)
    cls = CARDRegressor if predictor.target.continuous else CARDClassifier
    fitted, arguments = Fitted.open(predictor, folder)
    return cls(**arguments)._set_fitted(fitted)
