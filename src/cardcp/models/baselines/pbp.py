"""`model=pbp`: probabilistic backpropagation."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import UnsuitableError, check_count
from cardcp.models.base import Backbone, MakeTrainer
from cardcp.models.baselines.base import Baseline
from cardcp.networks.mlp import MLP
from cardcp.networks.pbp import RATE, SHAPE, Posterior
from cardcp.prediction import Prediction
from cardcp.randomness import derive_seed

EPOCHS, MOST_UPDATES = 40, 100_000


class Pbp(Baseline):
    """A Bayesian ReLU network, which takes only its widths from the backbone.

    It learns a row at a time, so on one CPU core, with no learning rate and no checkpoints.
    """

    tasks = ("regression",)

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, prior: Mapping[str, Any]
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.epochs = check_count("model.prior.epochs", prior["epochs"])
        inputs, outputs = preprocessing.inputs, preprocessing.outputs
        if not isinstance(plan := backbone(inputs, outputs, 1), MLP):
            raise UnsuitableError("model=pbp needs an MLP's widths. Use backbone=auto.")
        shapes = [(a + 1, b) for a, b in pairwise([inputs, *plan.widths, outputs])]
        self.means = nn.ParameterList(torch.randn(s).double() / s[0] ** 0.5 for s in shapes)
        variance = RATE / (SHAPE - 1)
        self.variances = nn.ParameterList(torch.full(s, variance).double() for s in shapes)
        self.gamma = nn.Buffer(torch.tensor([[SHAPE], [RATE]]).double().repeat(1, outputs))
        self.requires_grad_(False)

    @classmethod
    def steps(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        return {"model.prior.epochs": min(EPOCHS, max(1, MOST_UPDATES // data.training_size))}

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        x, y = (each.double().numpy() for each in self.training_rows(data)[:2])
        posterior = self._posterior()
        random = np.random.default_rng(derive_seed(self.seed, "order"))
        with data.progress("PBP", self.epochs) as advance, np.errstate(all="ignore"):
            for _ in range(self.epochs):
                for row in random.permutation(len(y)):
                    posterior.absorb(x[row], y[row])
                advance(1)

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        posterior = self._posterior()
        mean, variance, kept = posterior.forward(self.encode(x).cpu().numpy())
        parts = map(torch.from_numpy, (mean, variance + posterior.noise, kept[-1][0][:, :-1]))
        return self.from_gaussians(x, sampling, *parts)

    def _posterior(self) -> Posterior:
        """On the CPU its arrays share the model's memory, so updating it trains the model."""
        means, variances = ([p.cpu().numpy() for p in ps] for ps in (self.means, self.variances))
        return Posterior(means, variances, self.gamma.cpu().numpy())
