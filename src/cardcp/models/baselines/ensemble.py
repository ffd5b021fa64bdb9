"""`model=ensemble`: deep ensembles (Lakshminarayanan, Pritzel and Blundell 2017)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import check_count
from cardcp.folds import Folds
from cardcp.models.base import MOST_VALIDATED, Backbone, MakeTrainer
from cardcp.models.baselines.base import VALIDATION, Baseline
from cardcp.prediction import Prediction
from cardcp.training.recipe import PriorRecipe


class Ensemble(Baseline):
    """An even mixture of members, each a Gaussian or a softmax that is fitted by its likelihood.

    Each holds out rows of its own, which choose the epoch. There is no adversarial training.
    """

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, prior: Mapping[str, Any]
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.recipe = PriorRecipe.of(prior)
        outputs = preprocessing.outputs * (1 if preprocessing.classes else 2)
        members = check_count("model.prior.members", self.recipe.members, least=2)
        self.network = backbone(preprocessing.inputs, outputs, members)

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        from cardcp.training.baselines import LikelihoodModule

        folds = Folds.cross(data.groups, self.recipe.members, 1, self.seed)
        module = LikelihoodModule(self.network, _nll, self.seed, self.recipe)
        x, y, ids, *_ = self._train(module, folds, data, make_trainer, MOST_VALIDATED)
        outputs = folds[ids].average(self.network(x).detach())  # one member holds each row out
        self._validate(self._mixed(x, VALIDATION, outputs[:, None], x), y)

    @torch.no_grad()
    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        hidden = self.network.features(self.encode(x))
        return self._mixed(x, sampling, self.network.head(hidden).movedim(0, 1), hidden[0])

    def _mixed(self, x: Tensor, sampling: Sampling, outputs: Tensor, hidden: Tensor) -> Prediction:
        if self.preprocessing.classes:
            return self.from_logits(x, outputs.log_softmax(-1).logsumexp(1), hidden)
        return self.from_gaussians(x, sampling, *_gaussians(outputs), hidden)


def _gaussians(outputs: Tensor) -> tuple[Tensor, Tensor]:
    means, raw = outputs.float().chunk(2, -1)
    return means, softplus(raw) + 1e-6


def _nll(outputs: Tensor, y: Tensor) -> Tensor:
    if not y.is_floating_point():
        return cross_entropy(outputs.movedim(-1, 1), y.expand(outputs.shape[:2]), reduction="none")
    means, variances = _gaussians(outputs)
    return ((y - means).square() / variances + variances.log()).sum(-1) / 2
