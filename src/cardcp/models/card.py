"""CARD: a diffusion of the residual around a frozen f_φ."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from cardcp.batch import Batch
from cardcp.conformal.extent import Extent
from cardcp.data.loaders import row_dataloaders
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.denoiser import Denoiser, Encoding, HeldOut
from cardcp.diffusion.samplers import Ancestral, ClosedForm
from cardcp.diffusion.sampling import Sampling
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import CardcpError
from cardcp.folds import Folds, resampled
from cardcp.models import budget
from cardcp.models.base import MOST_VALIDATED, Backbone, MakeTrainer, Model, Parts
from cardcp.models.prior import OutOfFold, Prior
from cardcp.models.prior_only import new_prior
from cardcp.models.widening import Widening
from cardcp.prediction import ClassPrediction, LabelPrediction, Prediction
from cardcp.progress import silent
from cardcp.randomness import derive_seed
from cardcp.targets import TARGETS, Target
from cardcp.tracing import if_any
from cardcp.training.recipe import DiffusionRecipe

if TYPE_CHECKING:
    from cardcp.data.base import Data, Part

SAMPLER = ClosedForm(16)
VALIDATION_DRAWS, MOST_DRAWN = 100, 10**7  # draws for each held-out row, and numbers in all


class Card(Model):
    """The CARD model: a prior, and a diffusion of the residual around it.

    The commands and the estimators `build` one from its settings, and `fit` it.

    Made by hand, it takes bare tensors, and `PriorModule` and `DiffusionModule` train its parts.

    Attributes:
        widening: For a table, how the uncertainty grows beyond the training rows.
        temperature: The paper's τ, for classes whose probabilities come from draws.
    """

    tasks: ClassVar[tuple[str, ...]] = tuple(TARGETS)
    reads_any_x = True
    sampler = "closed_form"
    default_denoiser: ClassVar[str] = "mixture"  # what `denoiser=auto` means
    widens: ClassVar[bool] = True
    recipe = DiffusionRecipe()
    _cached_target: tuple[Any, Any] = None, None

    def __init__(
        self, target: Target, prior: Prior, denoiser: Denoiser, schedule: Schedule, seed: int = 0
    ) -> None:
        super().__init__(Preprocessing.of(target), None, seed)
        for part, kind in ((prior, Prior), (denoiser, Denoiser), (schedule, Schedule)):
            if not isinstance(part, kind):
                raise CardcpError(f"{type(part).__name__} must subclass cardcp.{kind.__name__}.")
        self.target, self.prior = target, prior
        self.denoiser = denoiser.attach(target, schedule, prior.inputs)
        self.widening = Widening()
        self.temperature = nn.Buffer(torch.tensor(1.0))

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
        """A subclass has no config file, so it gets the keys that this signature names."""
        target, recipe = preprocessing.target, DiffusionRecipe(**diffusion)
        sizes = {key: getattr(recipe, key) for key in ("width", "members", "components")}
        offered = {"image": preprocessing.image, "one_network": not preprocessing.features}
        denoiser = parts("denoiser", cls.default_denoiser, target=target, **offered, **sizes)
        prior = new_prior(preprocessing, backbone, seed, prior, denoiser.image_input)
        schedule = parts("schedule", denoiser.default_schedule, timesteps=recipe.timesteps)
        self = cls(target, prior, denoiser, schedule, seed, **keys)
        self.preprocessing, self.recipe = preprocessing, recipe
        return self

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        own = data.preprocessing.target.recipe(settings, budget.diffusion_rows(settings, data))
        return budget.prior(settings, data) | budget.diffusion(settings, data) | own

    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        """Train f_φ, then the denoiser on f_φ's out-of-fold residuals."""
        from cardcp.training.diffusion import DiffusionModule
        from cardcp.training.trainer import fit_stage

        self.prior.fit_once(data, make_trainer)
        seed, recipe = derive_seed(self.seed, "diffusion"), self.recipe
        out_of_fold, scale = self.prior.out_of_fold(data), self.prior.link.error_scale
        if self.preprocessing.features and self.widens:
            self.widening.fit(out_of_fold.rows, self.preprocessing)
        y = self.target.spread(out_of_fold.rows.y, scale, seed)
        out_of_fold = out_of_fold._replace(rows=out_of_fold.rows._replace(y=y))
        self.denoiser.prepare(y[resampled(torch.arange(len(y)), out_of_fold.rows.weight)], scale)
        loaders, folds = self._dataloaders(out_of_fold, data, seed)
        module = DiffusionModule(self.denoiser, None, seed, **recipe.optimization)
        fit_stage(module, loaders, folds, recipe.epochs, data, make_trainer)
        self.validation_metrics = {"denoiser_kept": True}
        if folds.held_out.any():
            self._finish(out_of_fold.held_out(folds, self.target.outputs), data)

    @property
    def extent(self) -> Extent | None:
        return self.widening.extent

    def check_weights(self) -> None:
        self.prior.check_weights()

    def prepare(self, x: Any, y: Tensor) -> None:
        """Measure f_φ's error on held-out rows. Call it between stages that you train yourself."""
        self.prior.fit_link(x, y := self.target.shaped(y))
        scale = self.prior.link.error_scale.cpu()
        self.denoiser.prepare(self.target.spread(y.cpu(), scale), scale)

    def batches(self, data: "Data", part: "Part", batch_size: int) -> Iterable[Batch]:
        return self.prior.batches(data, part, batch_size)

    @torch.no_grad()
    def predict(self, x: Any, sampling: Sampling | None = None) -> Prediction:
        prior, encoding = self._encode(x)
        sampling = sampling or Sampling(SAMPLER, self.target.n_samples)
        tau = self.temperature.item()
        return self._diffusing.diffused(prior, self.denoiser, encoding, sampling, tau)

    def sample(self, x: Any, n_samples: int) -> Tensor:
        """Return independent draws of y, shape (n, N, d)."""
        return self.target.draws(self.independent().predict(x, Sampling(SAMPLER, n_samples)))

    @torch.no_grad()
    def trajectory(self, x: Any, sampling: Sampling, rows: Any = slice(None)) -> Tensor:
        """Return y_t at each step of the reverse process of some `rows`: (n, N, steps + 1, d)."""
        prior, encoding = self._encode(x)
        paths = sampling.trajectory(self.denoiser, encoding[rows], prior.keys[rows])
        return self._diffusing.decode_paths(paths, prior[rows])

    @property
    def _diffusing(self) -> Target:
        """The target in the diffusion's units. It is cached, since they are slow to compute."""
        scale = self.prior.link.error_scale
        if (key := (self.target, scale.tolist())) != self._cached_target[0]:
            self._cached_target = key, self.target.diffusing(scale)
        return self._cached_target[1]

    def _encode(self, x: Any) -> tuple[Prediction, Encoding]:
        """Return f_φ's prediction and the denoiser's encoding, widened on unfamiliar rows."""
        if self.prior.training or self.denoiser.training:
            self.eval()
        doubt = self.widening.doubt(x, self.preprocessing)
        prior, (f, inputs, _) = self.prior.predict(x if doubt is None else doubt.x, self._keys)
        if doubt is None:
            return prior, self.denoiser.encode(inputs, f)
        if isinstance(prior, ClassPrediction | LabelPrediction):
            flat = replace(prior, logits=prior.logits * doubt.factor.to(prior.logits))
            return flat, self.denoiser.flattened(inputs, f, doubt.factor.to(f))
        encoding, target = self.denoiser.encode(inputs, f), self._diffusing
        least = self.widening.least_variance(doubt, encoding.centre, target.units)  # type: ignore[attr-defined]
        wide = self.denoiser.widened(encoding, doubt.variance.to(f), least.to(f))
        fields = if_any(doubt.unfamiliar, [*vars(wide).values()], [*vars(encoding).values()])
        return prior, Encoding(*fields)

    def _dataloaders(self, out_of_fold: OutOfFold, data: "Data", seed: int) -> tuple[Any, Folds]:
        """Return the loaders of the diffusion stage, and the rows that its members hold out."""
        folds = self.prior.denoiser_folds(out_of_fold, self.denoiser.members, seed)
        rows, size = out_of_fold.rows, self.recipe.batch_size
        return row_dataloaders(rows, folds, size, seed, data.job_ranks, data.batch_loading), folds

    @torch.no_grad()
    def _finish(self, rows: HeldOut, data: "Data") -> None:
        """On rows that both stages held out: call `Denoiser.finish`, fit τ, and validate."""
        target, slow = self._diffusing, self.sampler == "ancestral"
        kept, gain = self.denoiser.finish(rows, torch.Generator().manual_seed(self.seed))
        most = min(MOST_VALIDATED, MOST_DRAWN // (VALIDATION_DRAWS * target.outputs))
        rows, device = self.denoiser.validation_rows(rows).take(slice(most)), data.job_device
        keys, y = self._keys(torch.cat([rows.f, rows.x], 1)), target.decode(rows.y)
        prior = self.prior.link.prediction(rows.f, keys, None)
        encoding = self.denoiser.encode_held_out(rows).map(lambda part: part.to(device))
        with (data.progress if slow else silent)("Validation", len(y)) as advance:
            sampling = Sampling(Ancestral() if slow else SAMPLER, VALIDATION_DRAWS, advance)
            prediction = target.diffused(prior, self.denoiser.to(device), encoding, sampling, 1.0)
        self.denoiser.cpu()
        prediction, tau = target.tempered(prediction, y)
        self.temperature.fill_(tau)
        self.widening.fit_typical_length(prediction)
        self.validation_metrics = target.validation(prediction, y)
        self.validation_metrics |= {"denoiser_kept": kept, "denoiser_gain": gain}
