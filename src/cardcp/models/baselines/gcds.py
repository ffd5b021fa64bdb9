"""`model=gcds`: a conditional generator, trained against a critic (Zhou et al. 2022)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import check_count
from cardcp.folds import Folds
from cardcp.models import budget
from cardcp.models.base import MOST_VALIDATED, Backbone, MakeTrainer
from cardcp.models.baselines.base import VALIDATION, Baseline
from cardcp.networks.adversaries import Adversaries
from cardcp.prediction import Prediction
from cardcp.training.recipe import PriorRecipe

POINTS = 8192  # draws made at once


class Gcds(Baseline):
    """A draw is G(η, x), for standard normal η of `noise_dimensions` numbers."""

    tasks = ("regression",)
    step_budget = budget.ADVERSARIAL

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone: Backbone,
        seed: int,
        prior: Mapping[str, Any],
        noise_dimensions: int,
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.recipe = PriorRecipe.of(prior)
        inputs, outputs = preprocessing.inputs, preprocessing.outputs
        noise = check_count("model.noise_dimensions", noise_dimensions)
        generator = backbone(inputs + noise, outputs, 1)
        self.network = Adversaries(generator, backbone(inputs + outputs, 1, 1), noise)

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        from cardcp.training.baselines import AdversarialModule

        folds = Folds.single(data.groups, self.recipe.validation, self.seed)
        module = AdversarialModule(self.network, self.seed, self.recipe)
        rows = self._train(module, folds, data, make_trainer, MOST_VALIDATED)
        self._validate(self._predict(rows.x, rows.x, VALIDATION), rows.y)

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        return self._predict(x, self.encode(x), sampling)

    @torch.no_grad()
    def _predict(self, x: Tensor, encoded: Tensor, sampling: Sampling) -> Prediction:
        size = max(1, POINTS // sampling.n_samples)
        noise = self.noise(x, sampling.n_samples, self.network.noise).to(encoded)
        draws = torch.cat(list(map(self.network.draws, encoded.split(size), noise.split(size))))
        quiet = torch.nn.functional.pad(encoded, (0, self.network.noise))
        return self.from_draws(x, draws, self.network.generator.features(quiet)[0])
