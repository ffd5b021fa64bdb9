"""CARD: a diffusion of the residual around a frozen f_φ, composed of four parts."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cardcp.data.batches import Batches
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.diffusion.samplers import Ancestral, ClosedForm
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import CardcpError
from cardcp.folds import resampled
from cardcp.models import budget
from cardcp.models.base import MOST_VALIDATED, Backbone, Model, Parts
from cardcp.models.prior import OutOfFold, Prior
from cardcp.models.prior_only import new_prior
from cardcp.prediction import Prediction
from cardcp.progress import silent
from cardcp.randomness import derive_seed
from cardcp.targets import TARGETS, Target
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import DiffusionRecipe

SAMPLER = ClosedForm(16)
VALIDATION_DRAWS, MOST_DRAWN = 100, 10**7  # for each held-out row, and in numbers for them all


class Card(Model):
    """The commands and the estimators `build` one from its settings, and `fit` it.

    Made by hand, it takes bare tensors, and `PriorModule` and `DiffusionModule` train its parts.

    Attributes:
        temperature: The paper's τ, for classes whose probabilities come from draws.
    """

    tasks: ClassVar[tuple[str, ...]] = tuple(TARGETS)
    reads_images = True
    sampler = "closed_form"
    default_denoiser: ClassVar[str] = "mixture"  # what `denoiser=auto` means
    recipe = DiffusionRecipe()
    temperature: Tensor

    def __init__(
        self, target: Target, prior: Prior, denoiser: Denoiser, schedule: Schedule, seed: int = 0
    ) -> None:
        super().__init__(Preprocessing([], []), None, seed)
        for part, kind in zip(
            (prior, denoiser, schedule), (Prior, Denoiser, Schedule), strict=True
        ):
            if not isinstance(part, kind):
                raise CardcpError(f"{type(part).__name__} must subclass cardcp.{kind.__name__}.")
        self.target, self.prior = target, prior
        self.denoiser = denoiser.attach(target, schedule, prior.inputs)
        self.register_buffer("temperature", torch.tensor(1.0))

    @classmethod
    def build(
        cls,
        preprocessing: Preprocessing,
        backbone: Backbone,
        seed: int,
        parts: Parts,
        *,
        prior: Any = None,
        diffusion: Any = None,
        **keys: Any,
    ) -> Self:
        target, recipe = preprocessing.target, DiffusionRecipe(**diffusion)
        sizes = {key: getattr(recipe, key) for key in ("width", "members", "components")}
        denoiser = parts(
            "denoiser", cls.default_denoiser, target=target, image=preprocessing.image, **sizes
        )
        prior = new_prior(preprocessing, backbone, seed, prior, denoiser.image_input)
        schedule = parts("schedule", denoiser.default_schedule, timesteps=recipe.timesteps)
        self = cls(target, prior, denoiser, schedule, seed, **keys)
        self.preprocessing, self.recipe = preprocessing, recipe
        return self

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        own = data.preprocessing.target.recipe(settings, budget.diffusion_rows(settings, data))
        return budget.prior(settings, data) | budget.diffusion(settings, data) | own

    def fit(self, data: Any, fitter: Fitter) -> None:
        """Train f_φ, then the denoiser on f_φ's out-of-fold residuals."""
        from cardcp.training.diffusion import DiffusionModule

        self.prior.fit_once(data, fitter)
        seed, recipe = derive_seed(self.seed, "diffusion"), self.recipe
        rows, scale = self.prior.out_of_fold(data, fitter), self.prior.link.error_scale
        rows = rows._replace(y=self.target.spread(rows.y, scale, seed))
        batches = self._batches(rows, data, fitter, seed)
        y = rows.y[resampled(torch.arange(len(rows.y)), data.weights)]
        self.denoiser.prepare(y, scale)
        module = DiffusionModule(self.denoiser, None, seed, **recipe.optimization)
        fitter.fit("Diffusion", module, batches, recipe.epochs)
        self.validation_metrics = {"denoiser_kept": True}
        if batches.folds.held_out.any():
            self._finish(rows.held_out(batches.folds, self.target.outputs), fitter)

    def check_weights(self) -> None:
        self.prior.check_weights()

    def prepare(self, x: Tensor, y: Tensor) -> None:
        """Between stages that you train yourself, measure f_φ's error on rows that it held out."""
        self.prior.fit_link(x, y := self.target.shaped(y))
        scale = self.prior.link.error_scale
        self.denoiser.prepare(self.target.spread(y, scale), scale)

    def read(self, x: Any, fitter: Fitter) -> Any:
        return self.prior.read(x, fitter)

    @torch.no_grad()
    def predict(self, x: Tensor, sampling: Sampling | None = None) -> Prediction:
        prior, encoding = self._encode(x)
        sampling = sampling or Sampling(SAMPLER, self.target.n_samples)
        return self._diffusing.diffused(
            prior, self.denoiser, encoding, sampling, self.temperature.item()
        )

    def sample(self, x: Tensor, n_samples: int) -> Tensor:
        """Return independent draws of y, shape (n, N, d)."""
        return self.target.draws(self.independent().predict(x, Sampling(SAMPLER, n_samples)))

    @torch.no_grad()
    def trajectory(self, x: Tensor, sampling: Sampling) -> Tensor:
        """Return y_t at every step of the reverse process, shape (n, N, steps + 1, d)."""
        prior, encoding = self._encode(x)
        paths = sampling.trajectory(self.denoiser, encoding, prior.keys)
        return self._diffusing.decode_paths(paths)

    @property
    def _diffusing(self) -> Target:
        return self.target.diffusing(self.prior.link.error_scale)

    def _encode(self, x: Tensor) -> tuple[Prediction, Encoding]:
        if self.prior.training or self.denoiser.training:
            self.eval()
        prior, given = self.prior.predict(x, self._keys)
        return prior, self.denoiser.encode(given.x, given.f)

    def _batches(self, rows: OutOfFold, data: Any, fitter: Fitter, seed: int) -> Batches:
        folds = self.prior.denoiser_folds(data, self.denoiser.members, seed)
        return Batches(rows.rows, rows.y, folds, self.recipe.batch_size, seed, fitter.ranks)

    @torch.no_grad()
    def _finish(self, rows: HeldOut, fitter: Fitter) -> None:
        """Make the choices that need rows which both stages held out, and validate on them."""
        target, slow = self._diffusing, self.sampler == "ancestral"
        kept, gain = self.denoiser.finish(rows, torch.Generator().manual_seed(self.seed))
        most = min(MOST_VALIDATED, MOST_DRAWN // (VALIDATION_DRAWS * target.outputs))
        rows, device = self.denoiser.validation_rows(rows).take(slice(most)), fitter.hardware.device
        keys, y = self._keys(torch.cat([rows.f, rows.x], 1)), target.decode(rows.y)
        prior = self.prior.link.prediction(rows.f, keys, None)
        parts = vars(self.denoiser.encode_held_out(rows))
        encoding = Encoding(**{name: part.to(device) for name, part in parts.items()})
        with (fitter.progress if slow else silent)("Validation", len(y)) as advance:
            sampling = Sampling(Ancestral() if slow else SAMPLER, VALIDATION_DRAWS, advance)
            prediction = target.diffused(prior, self.denoiser.to(device), encoding, sampling, 1.0)
        self.denoiser.cpu()
        prediction, tau = target.tempered(prediction, y)
        self.temperature.fill_(tau)
        self.validation_metrics = target.validation(prediction, y)
        self.validation_metrics |= {"denoiser_kept": kept, "denoiser_gain": gain}
