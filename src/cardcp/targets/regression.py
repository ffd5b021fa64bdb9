"""One or several numbers."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from cardcp.conformal.regions import Intervals
from cardcp.conformal.support import restricted
from cardcp.denoisers.mixture import MixtureDenoiser
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.joint import Joint
from cardcp.diffusion.likelihood import MOST_EXACT
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.units import Decoded, Units
from cardcp.errors import CardcpError, check_count
from cardcp.folds import Folds, ensemble_gain
from cardcp.metrics import regression
from cardcp.prediction import Distribution, NumberPrediction
from cardcp.targets.base import Columns, Link, Metrics, Reach, Target, number_columns, plain

GROUP = 500  # validation rows that share a variance
FREEDOM = 30  # the most degrees of freedom of the validation loss's Student's t
# How far f_φ may predict beyond the training targets, as a share of their range. On a row with an
# extreme input, a network that saw nothing like it can otherwise be off by any amount.
MARGIN = 0.5
FARTHEST = 5  # an error beyond this multiple of the reach has no gradient
SMEARING = 0.5, 100  # the range of the smearing factor


class Regression(Target):
    """A target of `outputs` numbers. They are learned in `units`, or by default as they are."""

    task = "regression"
    continuous = True
    n_samples = 1000
    main_metrics = ("rmse", "prior_rmse", "crps", "nll", "nll_card", "qice", "picp")
    validation_metrics = ("crps", "rmse", "nll")

    def __init__(
        self, outputs: int = 1, units: Units | None = None, names: Sequence[str] = ()
    ) -> None:
        self.outputs, self.names = check_count("outputs", plain(outputs)), plain(names)
        self.units = units or Units.identity(self.outputs)

    @classmethod
    def of(cls, columns: Sequence[str], classes: Any = None, units: Units | None = None) -> Self:
        return cls(len(columns), units, columns)

    @property
    def column_kind(self) -> str:
        return "number"

    def outcomes(self, y: Tensor, most: int) -> Tensor:
        return self.units.encode(self.units.usual(y))[:, :most]

    def recipe(self, settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """Several targets need a longer and wider second stage, and many need fewer members."""
        kind, many = settings["denoiser"]["kind"], self.outputs > MOST_EXACT
        if self.outputs == 1 or kind not in ("auto", "mixture", "mlp"):
            return {}
        members = 1 if many or kind == "mlp" else 5
        given = settings["model"]["diffusion"]["batch_size"]
        size = 128 if many or rows < 20_000 else 256
        size = size if given is None else check_count("model.diffusion.batch_size", given)
        steps = 1500 * (rows / 1000) ** 0.4 if members == 1 else 130 * (rows / 1000) ** 0.75
        steps = min(max(steps, 100), 8000)
        own = {
            "members": members,
            "width": 512 if many else 64 if rows < 20_000 and members > 1 else 128,
            "lr": 0.002 if many else 0.005,
            "batch_size": size,
            "epochs": math.ceil(steps / math.ceil(0.8 * rows / size)),
        }
        found: dict[str, Any] = {f"model.diffusion.{key}": value for key, value in own.items()}
        found |= {"denoiser.depth": 0} if kind == "mixture" else {}
        return found | ({"n_samples": 100} if many else {})

    @property
    def reach(self) -> Reach:
        """The range of the training targets without their outliers, and at least 1."""
        spans = self.units.encode(self.units.highest) - self.units.encode(self.units.lowest)
        return spans.clamp(min=1).tolist() if spans.isfinite().all() else None

    def encode(self, y: Tensor) -> Tensor:
        return self.units.encode(y).float()

    def decode(self, y: Tensor) -> Tensor:
        return self.units.rounded(self.units.bounded(y))

    def decode_paths(self, y: Tensor, prior: Any) -> Tensor:
        paths = self.units.bounded(y)
        return torch.cat([paths[:, :, :-1], self.units.rounded(paths[:, :, -1:])], 2)

    @staticmethod
    def shaped(y: Tensor) -> Tensor:
        return y.reshape(len(y), -1).float()

    @staticmethod
    def loss(
        outputs: Tensor, y: Tensor, noise_weighting: float, reach: Reach, weights: Tensor | None
    ) -> Tensor:
        """Squared error, which with a `noise_weighting` w is divided by σ(x)^w.

        The network then also outputs log σ(x), the size of its error. The best fit is still
        E[y | x], but it becomes precise where the noise is small, as the diffusion needs it to be.
        Beyond the `reach`, an error's gradient falls as the error grows.
        """
        counts = 1.0 if weights is None else weights[..., None]
        if not noise_weighting:
            return (counts * _shrink_outliers(outputs - y, reach).square()).mean()
        mean, log_sigma = outputs.float().chunk(2, -1)
        error, log_sigma = _shrink_outliers(mean - y, reach), log_sigma.clamp(-9, 3)
        # An error above the target's own sd is of a row that has yet to be learned, not noise.
        precision = (-noise_weighting * log_sigma.detach().clamp(max=0)).exp()
        fit = (counts * precision / precision.mean((0, 1)) * error.square()).mean()
        # σ learns from Laplace's NLL, weighted by a tenth of the fit. Only its gradient is added.
        spread = (counts * (log_sigma + error.detach().abs() / log_sigma.exp())).mean()
        return fit + 0.1 * fit.detach() * (spread - spread.detach())

    @staticmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """A robust log RMSE. If the network gives σ(x), average it over bins of similar σ."""
        means, log_sigma = outputs.tensor_split([y.shape[1]], -1)
        squared = _ensemble_errors(means - y, folds).square().mean(1) + 1e-30
        groups: Sequence[Tensor] = [squared]
        if log_sigma.numel():
            order = folds.average(log_sigma).mean(1).argsort()
            groups = squared[order].tensor_split(1 + len(y) // GROUP)
        return torch.stack([*map(_student_nll, groups)]).mean()

    @staticmethod
    def out_of_fold(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        return y + _ensemble_errors(outputs - y, folds)

    def link(self) -> Link:
        return MeanLink(self.units)

    def mixture_denoiser(
        self, width: int, members: int, components: int, one_network: bool
    ) -> Denoiser:
        return MixtureDenoiser(width, members, components, self.units)

    def diffusing(self, error_scale: Tensor) -> Self:
        new = copy.copy(self)
        new.units = self.units.warped(error_scale)
        return new

    def spread(self, y: Tensor, error_scale: Tensor, seed: int = 0) -> Tensor:
        return self.units.warped(error_scale).spread(y, torch.Generator().manual_seed(seed))

    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> NumberPrediction:
        own = Decoded(sampling.distribution(denoiser, encoding, prior.keys), self.units)
        if isinstance(own.base, Joint):
            return replace(prior, mean=_mean(own.base.mixture, self.units), distribution=own)
        mean = own.robust_mean(prior.mean) if sampling.wants_mean else prior.mean
        return replace(prior, mean=mean, distribution=own)

    def default_score(self, has_distribution: bool) -> str:
        return "quantile" if has_distribution else "residual"

    def draws(self, prediction: NumberPrediction) -> Tensor:
        return distribution_of(prediction).draws

    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        own = prediction.distribution
        if isinstance(own, Decoded) and (own.units.whole or own.units.has_atoms):
            smooth = regression.by_row(replace(prediction, distribution=own.unrounded), y)
            return smooth | regression.of_whole_numbers(own, y, prediction.keys)
        return regression.by_row(prediction, y)

    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        return regression.summary(rows) | regression.of_constant(seen, rows["y"])

    def restricted(self, region: Any, inferred: bool) -> Any:
        return restricted(region, self.units, inferred)

    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        def at(levels: Sequence[float]) -> tuple[Tensor, ...]:
            wanted = torch.tensor(levels, dtype=torch.float64)
            return distribution_of(prediction).quantiles(wanted).unbind(1) if levels else ()

        found = {"mean": prediction.mean}
        if region is not None:
            found |= {"lower": region.hull.lower, "upper": region.hull.upper}
        elif prediction.distribution is not None:  # the model's own central 90%
            found |= zip(("lower", "upper"), at([0.05, 0.95]), strict=True)
        found |= zip((f"q_{level:g}" for level in quantiles), at(quantiles), strict=True)
        columns = number_columns(found, self.names)
        if isinstance(region, Intervals):
            pieces = (region.pieces(row).tolist() for row in range(len(prediction)))
            columns["region"] = list(map(json.dumps, pieces))
        return columns


class MeanLink(Link):
    """Keeps f near the training targets, and decodes it to a mean.

    Attributes:
        own_error: f's root mean square error, in the targets' own units.
        smearing: A floor, and a factor that multiplies the mean's height above it. If a heavy tail
            was compressed, the mean in the network's units decodes to less than the mean of y.
    """

    own_error: Tensor
    smearing: Tensor
    bounds: Tensor

    def __init__(self, units: Units) -> None:
        super().__init__(d := len(units.centre))
        self.units = units
        self.register_buffer("own_error", torch.ones(d, dtype=torch.float64))
        self.register_buffer("smearing", torch.tensor([[0.0], [1.0]]).double().repeat(1, d))
        self.register_buffer("bounds", torch.tensor([[-math.inf], [math.inf]]).repeat(1, d))

    def prepare(self, y: Tensor) -> None:
        """Set the bounds. They are rounded outwards, so that they reveal no row's target."""
        low, high = y.aminmax(dim=0)
        margin = MARGIN * (high - low)
        self.bounds.copy_(
            torch.stack([(4 * (low - margin)).floor(), (4 * (high + margin)).ceil()]) / 4
        )

    def fit(self, outputs: Tensor, y: Tensor) -> None:
        """Clamp f and y to the usual range. An error wider than that range counts as zero."""
        units, floor, outputs = self.units, self.units.lowest, outputs.double()
        low, high = units.encode(floor), units.encode(units.highest)
        wild = (outputs - units.encode(y)).abs() > (high - low).clamp(min=1)
        y, outputs = units.usual(units.decode(outputs).where(wild, y)), outputs.clamp(low, high)
        self.error_scale.copy_((outputs - units.encode(y)).square().mean(0).sqrt().clamp(min=1e-6))
        factor = ((y - floor).sum(0) / (units.bounded(outputs) - floor).sum(0)).nan_to_num(1)
        smearing = torch.stack([floor, factor.clamp(*SMEARING)])
        self.smearing.copy_(smearing.where(units.knee > 0, self.smearing))
        self.own_error.copy_((self._decoded(outputs) - y).square().mean(0).sqrt())
        self.own_error.clamp_(min=1e-6 * units.slope(units.centre))

    def bounded(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(*self.bounds)

    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> NumberPrediction:
        mean, scale = self._decoded(f), self.own_error.cpu()
        return NumberPrediction(mean, keys, scale, prior_mean=mean, features=features)

    def _decoded(self, f: Tensor) -> Tensor:
        units, (floor, factor) = self.units, self.smearing.cpu()
        return (floor + factor * (units.bounded(f.cpu()) - floor)).clamp(units.low, units.high)


def _shrink_outliers(errors: Tensor, reach: Reach) -> Tensor:
    """Shrink errors beyond the reach, so that their squares grow only as a logarithm does."""
    if reach is None:
        return errors
    errors = errors.clamp(-FARTHEST * (unit := errors.new_tensor(reach)), FARTHEST * unit)
    sizes = (errors / unit).abs().clamp(min=1)
    return errors * (1 + 2 * sizes.log()).sqrt() / sizes


def distribution_of(prediction: NumberPrediction) -> Distribution:
    if prediction.distribution is None:
        raise CardcpError('This model predicts only points. Use model="card".')
    return prediction.distribution


def _mean(mixture: FactorMixture, units: Units) -> Tensor:
    """Return the mean in the targets' own units, by three Gauss-Hermite nodes in each component.

    A node goes no further than the training targets do, lest one wide component decide the mean.
    """
    means = mixture.means
    if not units.compressed and not units.warp:
        return units.bounded(mixture.average(means))
    reach = 3**0.5 * mixture.marginal_sds
    low = (means - reach).maximum(units.encode(units.lowest)).minimum(means)
    high = (means + reach).minimum(units.encode(units.highest)).maximum(means)
    decode = units.bounded if units.warp else units.decode
    curved = mixture.average(decode(low) + 4 * decode(means) + decode(high)) / 6
    straight = (units.knee == 0) & ~units.soft.any(0) & ~units.atoms.isfinite().any(0)
    mean = curved.where(~straight, units.decode(mixture.average(means)))
    return mean.clamp(units.low, units.high)


def _student_nll(squares: Tensor) -> Tensor:
    """Return the NLL of a Student's t with a fitted scale, which one outlier cannot dominate."""
    variance = squares.median().maximum(1e-6 * squares.mean())
    nu = min(FREEDOM, 2 + len(squares) / 8)  # it withstands one wild error in nu + 1
    for _ in range(20):
        variance = ((nu + 1) * squares / (nu + squares / variance)).mean()
    return (variance.log() + (nu + 1) * (squares / variance / nu).log1p().mean() - 1) / 2


def _ensemble_errors(errors: Tensor, folds: Folds) -> Tensor:
    """Return the errors of the members that held each row out, shrunk to the whole ensemble's."""
    return ensemble_gain(errors, folds) * folds.average(errors)
