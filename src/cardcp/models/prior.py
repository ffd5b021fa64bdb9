"""`model=prior`: f_φ alone. Both CARD models hold one."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.temperature import fit_temperature
from cardcp.data.base import DataModule
from cardcp.data.batches import Folds
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import check_count, check_number
from cardcp.models import budget
from cardcp.models.base import Backbone, Model
from cardcp.networks.mlp import usual_waves
from cardcp.prediction import ClassPrediction, NumberPrediction, Prediction
from cardcp.randomness import row_keys
from cardcp.training.fitter import Fitter
from cardcp.training.prior import PriorModule, ensemble_gain
from cardcp.training.recipe import Recipe

CHUNK = 1024  # rows through the network at once
# How far a member may predict beyond the training targets, as a share of their range. On a row
# with an extreme input, a member that saw nothing like it can otherwise be off by any amount.
MARGIN = 0.5


@dataclass(frozen=True, kw_only=True)
class PriorRecipe(Recipe):
    """The keys under `model.prior`.

    Attributes:
        members: The size of the ensemble. Its members validate on each other's rows.
        validation: The share of rows that a lone member holds out to choose its epoch.
        refit: Whether a lone member then starts again on all rows, for that many epochs.
        weighting: See `PriorModule`. It applies to numbers.
    """

    members: int = 1
    validation: float = 0.2
    refit: bool = False
    weighting: float = 0.0

    def __post_init__(self) -> None:
        self.check("model.prior")
        check_count("model.prior.members", self.members)
        check_number("model.prior.validation", self.validation, below=1)
        check_number("model.prior.weighting", self.weighting, zero=True)

    def folds(self, n: int, seed: int) -> Folds:
        if self.members == 1:
            return Folds.single(n, self.validation, seed)
        return Folds.cross(n, self.members, 2 if self.members >= 6 else 1, seed)


class Prior(Model):
    """The mean of an ensemble's outputs. For numbers it is a point predictor."""

    gives_distribution = False
    temperature: Tensor
    error_scale: Tensor
    bounds: Tensor

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, prior: Mapping[str, Any]
    ) -> None:
        super().__init__(preprocessing, seed)
        self.recipe, outputs = PriorRecipe(**prior), preprocessing.outputs
        weighted = self.recipe.weighting and not preprocessing.classes
        self.network = backbone(
            preprocessing.inputs, outputs * (2 if weighted else 1), self.recipe.members
        )
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("error_scale", torch.ones(outputs))
        self.register_buffer("bounds", torch.tensor([[-math.inf], [math.inf]]).repeat(1, outputs))

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: DataModule) -> dict[str, Any]:
        rows = len(data.train_rows.x)
        plain = settings["backbone"]["kind"] in ("mlp_paper", "mlp_ncp")  # as their papers had them
        return budget.stage_budget("prior", settings, rows) | {
            "backbone.kind": "mlp",
            "backbone.widths": budget.widths(rows),
            "backbone.dropout": 0.0,
            "backbone.waves": usual_waves(data.preprocessing.inputs),
            "model.prior.members": 1 if plain else 8,
            "model.prior.weighting": 0.0 if plain else 1.0,
            "sampler.kind": "ode",
            "score.kind": "raps" if data.preprocessing.classes else "residual",
        }

    def fit(self, data: DataModule, fitter: Fitter) -> None:
        self.fit_and_predict(data, fitter)

    def fit_and_predict(self, data: DataModule, fitter: Fitter) -> Tensor:
        """Fit, and return f_φ on the training rows, shape (n, outputs), for the diffusion stage.

        An ensemble's errors there are as large as they will be on new rows: each row is predicted
        by members that held it out, and moved towards y by what the other members would gain.
        """
        (x, y), start = data.encoded, copy.deepcopy(self.network.state_dict())
        folds = self.recipe.folds(len(x), self.seed)
        stage = self._train("prior", "Prior", data, folds, self.recipe, fitter)

        if not self.preprocessing.classes:
            low, high = y.aminmax(dim=0)
            margin = MARGIN * (high - low)
            self.bounds.copy_(torch.stack([low - margin, high + margin]))
        outputs, held_out = self._members(x)[0], folds.held_out.any(0)
        f = folds.average(outputs)
        if self.preprocessing.classes:
            self.temperature.fill_(fit_temperature(lambda t: f[held_out] / t, y[held_out]))
        else:
            f = y + ensemble_gain(outputs - y, folds) * (f - y)
            self.error_scale.copy_((f - y)[held_out].square().mean(0).sqrt().clamp(min=1e-6))

        if self.recipe.refit and self.recipe.members == 1:
            self.network.load_state_dict(start)
            recipe = replace(self.recipe, epochs=max(1, int(stage.best_epoch)), patience=None)
            self._train("refit", "Prior, refit", data, Folds.single(len(x), 0, 0), recipe, fitter)
            f = self._members(x)[0][0]
        return f

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        sampling.advance(len(x))
        return self.predict_with_outputs(x)[0]

    def predict_with_outputs(self, x: Tensor) -> tuple[Prediction, Tensor, Tensor]:
        """Return the prediction, and what a denoiser reads: encoded x, and f_φ's raw outputs."""
        encoded = self.preprocessing.encode_x(x).to(self.temperature.device)
        outputs, features = self._members(encoded)
        f, keys, features = outputs.mean(0), row_keys(x, self.seed), features.cpu()
        if self.preprocessing.classes:
            logits = (f / self.temperature).cpu()
            return ClassPrediction(logits, keys, prior_logits=logits, features=features), encoded, f
        mean = self.preprocessing.decode_y(f)
        scale = self.error_scale.cpu() * self.preprocessing.target_scale
        return NumberPrediction(mean, keys, scale, prior_mean=mean, features=features), encoded, f

    def _train(
        self, name: str, label: str, data: DataModule, folds: Folds, recipe: Recipe, fitter: Fitter
    ) -> PriorModule:
        batches = data.batches(folds, recipe.batch_size, self.seed)
        stage = PriorModule(self.network, batches, recipe, self.seed, self.recipe.weighting)
        fitter.fit(name, label, stage)
        return stage

    @torch.no_grad()
    def _members(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return every member's outputs, shape (K, n, outputs), and the first's features."""
        outputs, features = [], []
        for rows in x.split(CHUNK):
            hidden = self.network.features(rows)
            outputs.append(self.network.head(hidden)[..., : self.preprocessing.outputs])
            features.append(hidden[0].clone())
        return torch.cat(outputs, 1).clamp(*self.bounds), torch.cat(features)
