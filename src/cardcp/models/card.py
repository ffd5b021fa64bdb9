"""`model=card`: the default. An ensemble f_φ, and a denoiser trained on its held-out errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.temperature import fit_temperature
from cardcp.data.base import DataModule
from cardcp.data.batches import Folds
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import check_count
from cardcp.models import budget
from cardcp.models.base import Backbone, Model
from cardcp.models.prior import CHUNK, Prior
from cardcp.networks.class_denoiser import ClassDenoiser
from cardcp.networks.mixture_denoiser import MixtureDenoiser
from cardcp.prediction import ClassDraws, NumberPrediction, Prediction
from cardcp.randomness import derive_seed
from cardcp.training.diffusion import DiffusionModule
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class CardRecipe(Recipe):
    """The keys under `model.diffusion`.

    Attributes:
        timesteps: T.
        width: Of the denoiser's hidden layers.
        members: How many encoders of x are pooled. Each holds out its own rows.
        components: Gaussians in each member's mixture. It applies to numbers.
    """

    timesteps: int
    width: int
    members: int
    components: int

    def __post_init__(self) -> None:
        self.check("model.diffusion")
        for key, least in {"timesteps": 2, "width": 1, "members": 2, "components": 1}.items():
            check_count(f"model.diffusion.{key}", getattr(self, key), least)


class Card(Model):
    """Class probabilities come from the denoiser's logits, never from counting draws."""

    denoiser: ClassDenoiser | MixtureDenoiser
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
        self.recipe = recipe = CardRecipe(**diffusion)
        shared = Schedule.cosine(recipe.timesteps), preprocessing.inputs, preprocessing.outputs
        if preprocessing.classes:
            self.denoiser = ClassDenoiser(*shared, recipe.members, recipe.width)
        else:
            self.denoiser = MixtureDenoiser(
                *shared, recipe.members, recipe.components, recipe.width
            )
        self.register_buffer("temperature", torch.tensor(1.0))

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: DataModule) -> dict[str, Any]:
        return (
            Prior.automatic(settings, data)
            | budget.stage_budget("diffusion", settings, len(data.train_rows.x))
            | {"score.kind": "raps" if data.preprocessing.classes else "quantile"}
        )

    def fit(self, data: DataModule, fitter: Fitter) -> None:
        f = self.prior.fit_and_predict(data, fitter) / self.prior.temperature
        (x, y), seed, denoiser = data.encoded, derive_seed(self.seed, "diffusion"), self.denoiser
        if isinstance(denoiser, MixtureDenoiser):
            denoiser.suit(y, self.prior.error_scale)
        folds = Folds.cross(len(x), self.recipe.members, 1, seed)
        batches = data.batches(folds, self.recipe.batch_size, seed)
        fitter.fit(
            "diffusion", "Diffusion", DiffusionModule(denoiser, batches, self.recipe, seed, f)
        )
        if isinstance(denoiser, ClassDenoiser):
            with torch.no_grad():
                logits = folds.average(denoiser.member_logits(x, f))
            self.temperature.fill_(fit_temperature(lambda t: logits / t, y))

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        prior, encoded, f = self.prior.predict_with_outputs(x)
        encoding = encode(self.denoiser, encoded, f / self.prior.temperature)
        if isinstance(prior, NumberPrediction):
            return with_distribution(prior, self.preprocessing, self.denoiser, encoding, sampling)
        logits = encoding.context.chunk(2, 1)[0] / self.temperature
        scaled = replace(encoding, context=torch.cat([logits, encoding.centre], 1))
        return replace(
            prior,
            logits=logits.cpu(),
            draw=lambda: ClassDraws(sampling.draws(self.denoiser, scaled, prior.keys)),
        )


@torch.no_grad()
def encode(denoiser: Denoiser, x: Tensor, f: Tensor) -> Encoding:
    """Encode any number of rows, a chunk at a time."""
    parts = [denoiser.encode(*rows) for rows in zip(x.split(CHUNK), f.split(CHUNK), strict=True)]
    fields = zip(*((part.context, part.centre, part.scale) for part in parts), strict=True)
    return Encoding(*map(torch.cat, fields))


def with_distribution(
    prior: NumberPrediction,
    preprocessing: Preprocessing,
    denoiser: Denoiser,
    encoding: Encoding,
    sampling: Sampling,
) -> NumberPrediction:
    """Add the denoiser's p(y | x), in the targets' own units, to f_φ's prediction."""
    centre = preprocessing.decode_y(encoding.centre)
    scale = encoding.scale.cpu() * preprocessing.target_scale
    distribution = sampling.distribution(
        denoiser, Encoding(encoding.context, centre, scale), prior.keys
    )
    return replace(prior, mean=distribution.mean, distribution=distribution)
