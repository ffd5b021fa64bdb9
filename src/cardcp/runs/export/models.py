"""Which of our models a graph can hold, and the form in which each is served."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cardcp.denoisers.categorical import CategoricalDenoiser
from cardcp.denoisers.mixture import MixtureDenoiser
from cardcp.denoisers.paths import PathDenoiser
from cardcp.diffusion.samplers import ClosedForm
from cardcp.errors import warn
from cardcp.models.card import Card
from cardcp.models.card_paper import CardPaper
from cardcp.models.estimator_prior import EstimatorPrior
from cardcp.models.prior_only import PriorOnly
from cardcp.runs.export import limits
from cardcp.runs.export.served import Served
from cardcp.runs.export.tables import Table
from cardcp.runs.export.tensors import Network, Pictures
from cardcp.runs.export.windows import Windows


def served(
    predictor: Any, x: Any = None, labels: Sequence[str] | None = None, as_array: bool = False
) -> Served:
    """Wrap a CPU copy of a `Predictor` for export. `Table` and `Network` explain the arguments."""
    limits.refuse(_of_model(predictor))
    limits.refuse(limits.of_method(predictor.method))
    predictor = predictor.replaced(model=copy.deepcopy(predictor.model).requires_grad_(False))
    model = predictor.place(torch.device("cpu")).model
    if getattr(model.prior, "sha256_keys", False):
        model.prior.sha256_keys = False
        if model.target.classes:
            warn(
                "An earlier release trained this model, so the file randomises its sets by other "
                "numbers than Python does. They cover as often, but some differ."
            )
    known = model.preprocessing
    if known.features:
        own: Served = Table(predictor, labels, as_array or not known.source)
    else:
        forms = {"images": Pictures, "series": Windows}
        own = forms[known.form](predictor) if known.form in forms else Network(predictor, x)
    own.about |= {"classes": known.classes, "targets": [each.name for each in known.targets]}
    return own


def _of_model(predictor: Any) -> Iterator[tuple[str, str]]:
    model, target = predictor.model, predictor.target
    if not isinstance(model, Card | PriorOnly) or isinstance(model, CardPaper):
        kind = predictor.description.get("model", {}).get("kind", type(model).__name__)
        yield f"model={kind}", "Train with model=card"
    if isinstance(model.prior, EstimatorPrior):
        yield (
            "A scikit-learn prior, such as LightGBM or CatBoost,",
            "Train with prior=auto, or export a ConformalRegressor or ConformalClassifier of its "
            "outputs",
        )
    if getattr(model.prior, "kriging", None) is not None and len(model.prior.kriging.x):
        yield "The kriging of f_φ", "Train with model.prior.neighbours=0, which is the default"
    if target.task == "multilabel":
        yield "A model of several labels a row", "Train a classifier for each label"
    if not isinstance(model, Card):
        return
    denoiser = model.denoiser
    if target.task == "regression" and target.outputs > 1:
        yield "The joint distribution of several targets", "Train a model for each, or model=prior"
    if not isinstance(denoiser, MixtureDenoiser | CategoricalDenoiser | PathDenoiser):
        yield f"The denoiser {type(denoiser).__name__}", "Use denoiser=auto, or a MixtureDenoiser"
    if isinstance(denoiser, MixtureDenoiser) and denoiser.exit.weight.any():
        yield "A correction that was not distilled", "Train again, with CARDRegressor or a command"
    if isinstance(denoiser, MixtureDenoiser) and type(predictor.sampling.sampler) is not ClosedForm:
        yield "A sampler other than the closed form", "Calibrate with sampler=closed_form"
    if isinstance(denoiser, PathDenoiser) and not predictor.sampling.sampler.deterministic:
        yield "A sampler that adds noise at each step", "Calibrate with sampler=short_ode"
