"""Predictions that say how sure they are: CARD diffusion models and conformal calibration."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cardcp.errors import CardcpError, CardcpWarning
from cardcp.imports import without_collection
from cardcp.version import __version__ as __version__

if TYPE_CHECKING:
    from cardcp.batch import Batch
    from cardcp.conformal.base import Method
    from cardcp.conformal.class_scores import ClassScore
    from cardcp.conformal.number_scores import NumberScore
    from cardcp.conformal.regions import Boxes
    from cardcp.conformal.scores import Score
    from cardcp.data.tabular import DataModule
    from cardcp.denoisers.mixture import MixtureDenoiser
    from cardcp.denoisers.mlp import MLPDenoiser
    from cardcp.diffusion.denoiser import Denoiser
    from cardcp.diffusion.schedule import Schedule
    from cardcp.estimators.classifier import CARDClassifier
    from cardcp.estimators.conformal import ConformalClassifier, ConformalRegressor
    from cardcp.estimators.forecaster import CARDForecaster
    from cardcp.estimators.loading import load
    from cardcp.estimators.regressor import CARDRegressor
    from cardcp.models.base import Model
    from cardcp.models.card import Card
    from cardcp.models.prior import Prior
    from cardcp.prediction import Prediction
    from cardcp.runs.predictor import Predictor
    from cardcp.targets import Classification, Regression
    from cardcp.training.diffusion import DiffusionModule
    from cardcp.training.prior import PriorModule

__all__ = [
    "Batch",
    "Boxes",
    "CARDClassifier",
    "CARDForecaster",
    "CARDRegressor",
    "Card",
    "CardcpError",
    "CardcpWarning",
    "ClassScore",
    "Classification",
    "ConformalClassifier",
    "ConformalRegressor",
    "DataModule",
    "Denoiser",
    "DiffusionModule",
    "MLPDenoiser",
    "Method",
    "MixtureDenoiser",
    "Model",
    "NumberScore",
    "Prediction",
    "Predictor",
    "Prior",
    "PriorModule",
    "Regression",
    "Schedule",
    "Score",
    "load",
]

_HOMES = {
    "Batch": "batch",
    "Boxes": "conformal.regions",
    "CARDClassifier": "estimators.classifier",
    "CARDForecaster": "estimators.forecaster",
    "CARDRegressor": "estimators.regressor",
    "Card": "models.card",
    "ClassScore": "conformal.class_scores",
    "Classification": "targets",
    "ConformalClassifier": "estimators.conformal",
    "ConformalRegressor": "estimators.conformal",
    "DataModule": "data.tabular",
    "Denoiser": "diffusion.denoiser",
    "DiffusionModule": "training.diffusion",
    "MLPDenoiser": "denoisers.mlp",
    "Method": "conformal.base",
    "MixtureDenoiser": "denoisers.mixture",
    "Model": "models.base",
    "NumberScore": "conformal.number_scores",
    "Prediction": "prediction",
    "Predictor": "runs.predictor",
    "Prior": "models.prior",
    "PriorModule": "training.prior",
    "Regression": "targets",
    "Schedule": "diffusion.schedule",
    "Score": "conformal.scores",
    "load": "estimators.loading",
}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `--help` is quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'cardcp' has no attribute {name!r}")
    with without_collection():
        return getattr(import_module(f"cardcp.{_HOMES[name]}"), name)
