"""`model=mc_dropout`: dropout left on when predicting (Gal and Ghahramani 2016)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.factors import FactorMixture
from cardcp.errors import UnsuitableError, check_count
from cardcp.folds import Folds
from cardcp.models.base import MOST_VALIDATED, Backbone, MakeTrainer
from cardcp.models.baselines.base import VALIDATION, Baseline
from cardcp.networks.mlp import MLP
from cardcp.prediction import Prediction
from cardcp.training.recipe import PriorRecipe


class McDropout(Baseline):
    """An even mixture of passes. Their masks are drawn once, and are the same for every row.

    Attributes:
        variance: The noise of each target around a pass, 1 / τ. Held-out rows choose it.
    """

    dropout = 0.05

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone: Backbone,
        seed: int,
        prior: Mapping[str, Any],
        passes: int,
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.recipe = PriorRecipe.of(prior)
        self.network = backbone(preprocessing.inputs, preprocessing.outputs, 1)
        if not isinstance(self.network, MLP) or not isinstance(self.network.dropout, nn.Dropout):
            raise UnsuitableError("model=mc_dropout needs an MLP with backbone.dropout above 0.")
        units = torch.ones(check_count("model.passes", passes), 1, sum(self.network.widths))
        self.masks = nn.Buffer(self.network.dropout(units))
        self.variance: Tensor = nn.Buffer(torch.ones(preprocessing.outputs))

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        from cardcp.training.baselines import LikelihoodModule

        folds = Folds.single(data.groups, self.recipe.validation, self.seed)
        module = LikelihoodModule(self.network, _loss, self.seed, self.recipe)
        rows = self._train(module, folds, data, make_trainer, 2 * MOST_VALIDATED)
        if not self.preprocessing.classes:
            self._fit_noise(self._passes(rows.x), self.target.encode(rows.y))
        rows = rows.take(slice(MOST_VALIDATED))
        self._validate(self._predict(rows.x, rows.x, VALIDATION), rows.y)

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        return self._predict(x, self.encode(x), sampling)

    @torch.no_grad()
    def _predict(self, x: Tensor, encoded: Tensor, sampling: Sampling) -> Prediction:
        passes, features = self._passes(encoded), self.network.features(encoded)[0]
        if self.preprocessing.classes:
            return self.from_logits(x, passes.log_softmax(-1).logsumexp(1), features)
        return self.from_gaussians(x, sampling, passes, self.variance, features)

    @torch.no_grad()
    def _passes(self, x: Tensor) -> Tensor:
        """Return shape (n, passes, outputs)."""
        masks = self.masks.split(self.network.widths, -1)
        each = (self.network.features(x, masks) for masks in zip(*masks, strict=True))
        return torch.stack([self.network.head(hidden)[0] for hidden in each], 1)

    def _fit_noise(self, passes: Tensor, y: Tensor) -> None:
        """Choose the likeliest `variance` among 24 fractions of the mean squared error."""
        error, even = (passes.mean(1) - y).square().mean(0) + 1e-12, passes.new_zeros(1)
        choices = [error * 2 ** (-i / 4) for i in range(24)]
        mixtures = (FactorMixture.diagonal(even, passes, v[None]) for v in choices)
        fits = torch.stack([each.log_prob(y[:, None]).sum() for each in mixtures])
        self.variance = choices[fits.argmax()]


def _loss(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return (outputs - y).square().sum(-1)
    return cross_entropy(outputs.movedim(-1, 1), y.expand(outputs.shape[:2]), reduction="none")
