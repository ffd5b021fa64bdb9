"""`model=card_paper`: the recipe of Han, Zheng and Zhou (2022)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.temperature import fit_temperature
from cardcp.data.base import DataModule
from cardcp.data.batches import Folds
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.samplers import Ancestral
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import check_count
from cardcp.models.base import Backbone, Model
from cardcp.models.card import encode, with_distribution
from cardcp.models.prior import Prior
from cardcp.networks.paper_denoiser import PaperDenoiser
from cardcp.prediction import ClassDraws, NumberPrediction, Prediction
from cardcp.randomness import row_keys
from cardcp.training.diffusion import DiffusionModule
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import Recipe

# Where the paper departs from its usual dropout of 0.1, batch of 32, and 5,000 epochs.
DROPOUT = {"boston": 0.2, "wine": 0.2, "yacht": 0.2, "year": 0.2, "energy": 0.05, "naval": 0.0}
BATCH_SIZE = {"kin8nm": 64, "naval": 64, "power": 64, "protein": 256, "year": 256}
EPOCHS = {"yacht": 10_000, "year": 500}

TEMPERATURE_ROWS = 1000  # the most held-out rows that are sampled to fit τ


@dataclass(frozen=True, kw_only=True)
class PaperRecipe(Recipe):
    """The keys under `model.diffusion`: T, and the width of ε_θ."""

    timesteps: int
    width: int

    def __post_init__(self) -> None:
        self.check("model.diffusion")
        check_count("model.diffusion.timesteps", self.timesteps, least=2)
        check_count("model.diffusion.width", self.width)


class CardPaper(Model):
    """The label is the majority vote of the draws, and the probabilities are their mean."""

    temperature: Tensor

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone: Backbone,
        seed: int,
        prior: Mapping[str, Any],
        diffusion: Mapping[str, Any],
    ) -> None:
        super().__init__(preprocessing, seed)
        self.prior = Prior(preprocessing, backbone, seed, prior)
        self.recipe = PaperRecipe(**diffusion)
        self.denoiser = PaperDenoiser(
            Schedule.linear(self.recipe.timesteps),
            preprocessing.inputs,
            preprocessing.outputs,
            self.recipe.width,
            classes=bool(preprocessing.classes),
        )
        self.register_buffer("temperature", torch.tensor(1.0))

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: DataModule) -> dict[str, Any]:
        name, classes = settings["data"]["kind"], bool(data.preprocessing.classes)
        batch_size = 256 if classes else BATCH_SIZE.get(name, 32)
        return Prior.automatic(settings, data) | {
            "backbone.kind": "mlp_paper",
            "backbone.dropout": DROPOUT.get(name, 0.1),
            "model.prior.batch_size": batch_size,
            # Classes keep their validation rows out of both stages, to fit τ on.
            "model.prior.validation": 0.1 if classes else 0.4,
            "model.prior.refit": not classes,
            "model.diffusion.batch_size": batch_size,
            "model.diffusion.epochs": 1000 if classes else EPOCHS.get(name, 5000),
            "model.diffusion.decay": "cosine" if classes else "none",
            "model.diffusion.amsgrad": not classes,
            "sampler.kind": "ancestral",
            "score.kind": "raps" if classes else "quantile",
        }

    def fit(self, data: DataModule, fitter: Fitter) -> None:
        f, (x, y) = self.prior.fit_and_predict(data, fitter), data.encoded
        share = self.prior.recipe.validation if self.preprocessing.classes else 0
        folds = Folds.single(len(x), share, self.seed)
        batches = data.batches(folds, self.recipe.batch_size, self.seed)
        stage = DiffusionModule(self.denoiser, batches, self.recipe, self.seed, f)
        stage.validation_batches = []  # the paper keeps the last weights
        fitter.fit("diffusion", "Diffusion", stage)
        if self.preprocessing.classes:
            rows = folds.held_out[0].nonzero()[:TEMPERATURE_ROWS, 0]
            with fitter.progress("Temperature", len(rows)) as advance:
                encoding = encode(self.denoiser, x[rows], f[rows])
                sampling = Sampling(Ancestral(), 100, advance)
                y0 = sampling.draws(self.denoiser, encoding, row_keys(x[rows], self.seed))
            self.temperature.fill_(fit_temperature(lambda t: _logits(ClassDraws(y0, t)), y[rows]))

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        prior, encoded, f = self.prior.predict_with_outputs(x)
        encoding = encode(self.denoiser, encoded, f)
        if isinstance(prior, NumberPrediction):
            return with_distribution(prior, self.preprocessing, self.denoiser, encoding, sampling)
        y0 = sampling.draws(self.denoiser, encoding, prior.keys)
        draws = ClassDraws(y0, self.temperature.item())
        return replace(prior, logits=_logits(draws), vote=draws.votes.argmax(1), draw=lambda: draws)


def _logits(draws: ClassDraws) -> Tensor:
    """Return the log of the draws' mean probabilities, up to a constant."""
    return (draws.closeness / draws.temperature).log_softmax(-1).logsumexp(1)
