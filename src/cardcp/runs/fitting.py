"""The one way in which the commands and the estimators train a model."""

from typing import TYPE_CHECKING

from cardcp.models.base import MakeTrainer
from cardcp.runs.building import new_model
from cardcp.runs.opening import predictor_of
from cardcp.runs.predictor import Predictor
from cardcp.runs.registry import Registry
from cardcp.runs.settings import Settings

if TYPE_CHECKING:
    from cardcp.data.base import Data


def untrained(settings: Settings, data: "Data", registry: Registry) -> Predictor:
    """Build the model for this data. That also checks the model's settings."""
    model = new_model(settings, data.preprocessing, registry)
    if data.weights is not None:
        model.check_weights()
    predictor = predictor_of(model, settings, registry)
    return predictor.replaced(ranks=data.job_ranks, progress=data.progress)


def fit(predictor: Predictor, data: "Data", make_trainer: MakeTrainer) -> None:
    """Train the model. The rows of `data.validation`, if any, then give the validation metrics."""
    model, target = predictor.model, predictor.target
    model.fit(data, make_trainer)
    names = (f"validation_{name}" for name in target.validation_metrics)
    model.validation_metrics = dict.fromkeys(names) | model.validation_metrics
    model._placed = None
    if data.validation_rows is not None:
        batches = model.batches(data, "validation", predictor.batch_size(data.training_size))
        held_out = predictor.place(data.job_device).joined(batches, "Validation")
        model.validation_metrics |= target.validation(*held_out)
