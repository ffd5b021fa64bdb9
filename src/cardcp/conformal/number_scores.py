"""Scores for regression. With several targets, each is measured in units of its typical error."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.conformal.level_sets import JointDensity, LevelSets
from cardcp.conformal.regions import Balls, Boxes, Intervals, nearest_distance
from cardcp.conformal.scores import Score
from cardcp.diffusion.joint import Joint
from cardcp.distributions.units import Decoded, Units
from cardcp.errors import UnsuitableError
from cardcp.prediction import Distribution, NumberPrediction, Task

FEWEST_ROWS_FOR_UNITS = 40


@dataclass(frozen=True, kw_only=True)
class NumberScore(Score):
    """The base class of scores for numbers. A subclass writes `__call__` and `region`.

    Attributes:
        units: Each target's typical error, relative to the first target's. If left out, it comes
            from the model or from tuning rows.
    """

    units: Sequence[float] | None = None
    task: ClassVar[Task] = "regression"

    def fallback_features(self, prediction: NumberPrediction) -> Tensor:
        given = prediction.mean if prediction.bounds is None else prediction.bounds
        return (given / self._units(prediction)).flatten(1)

    def wants_tuning(self, prediction: NumberPrediction) -> bool:
        unknown = self.units is None and prediction.error_scale is None
        return unknown and prediction.mean.shape[1] > 1 and len(prediction) >= FEWEST_ROWS_FOR_UNITS

    def tuned(self, prediction: NumberPrediction, y: Tensor) -> Self:
        scale = prediction.error_scale
        if scale is None:
            scale = (y - prediction.mean).abs().mean(0)
            scale = scale.where(scale > 0, 1.0)  # also where there are no rows
        return replace(self, units=self.units or (scale / scale[0]).tolist())

    def _units(self, prediction: NumberPrediction) -> Tensor:
        assert self.units is not None, "Method.calibrate must call tune_score first"
        return prediction.mean.new_tensor(self.units)


@dataclass(frozen=True, kw_only=True)
class BoxScore(NumberScore):
    """max(lower - y, y - upper) for a box that the model proposes, and the largest over targets.

    A box is never empty: one that the threshold would turn inside out shrinks to its midpoint.
    """

    @abstractmethod
    def proposal(self, prediction: NumberPrediction) -> Boxes:
        """Return the box that calibration then widens or narrows."""

    def __call__(self, prediction: NumberPrediction, y: Tensor) -> Tensor:
        box = self.proposal(prediction)
        return (torch.maximum(box.lower - y, y - box.upper) / self._units(prediction)).amax(1)

    def region(self, prediction: NumberPrediction, threshold: Tensor) -> Boxes:
        box = self.proposal(prediction)
        grown = _grown(box, threshold[:, None] * self._units(prediction))
        middle = (box.lower + box.upper) / 2
        return Boxes(grown.lower.minimum(middle), grown.upper.maximum(middle))


@dataclass(frozen=True, kw_only=True)
class Residual(BoxScore):
    """|y - f(x)|."""

    def proposal(self, prediction: NumberPrediction) -> Boxes:
        return Boxes(prediction.mean, prediction.mean)


@dataclass(frozen=True, kw_only=True)
class Quantile(BoxScore):
    """max(q_lo(x) - y, y - q_hi(x)), with alpha split over both tails of every target.

    Attributes:
        one_sided: For a single target that often lies on a bound, as counts do on 0. A row's
            interval then starts at the bound if that is shorter, with all of alpha in one tail.
    """

    one_sided: bool | None = None
    needs_distribution: ClassVar[bool] = True

    def tuned(self, prediction: NumberPrediction, y: Tensor) -> Self:
        return replace(super().tuned(prediction, y), one_sided=self.one_sided is not False)

    def proposal(self, prediction: NumberPrediction) -> Boxes:
        if prediction.bounds is not None:
            return Boxes(*prediction.bounds.unbind(1))
        tail = self.alpha / (2 * prediction.mean.shape[1])
        levels = torch.tensor([tail, 1 - tail], dtype=torch.float64)
        return Boxes(*_unrounded(prediction).quantiles(levels).unbind(1))

    def __call__(self, prediction: NumberPrediction, y: Tensor) -> Tensor:
        if (units := self._one_sided_units(prediction)) is None:
            return super().__call__(prediction, y)
        box, side = self._shortest(prediction, units)
        below, above, step = box.lower - y, y - box.upper, float(units.whole)
        # The bound is in the interval at any threshold. A count on the bound scores 1 less, or the
        # many such rows would tie near 0, and hold the threshold too high for all other rows.
        scores = torch.maximum(below, above)
        scores = (above - step * (below == 0)).where((side < 0) & (below <= 0), scores)
        return (below - step * (above == 0)).where((side > 0) & (above <= 0), scores)[:, 0]

    def region(self, prediction: NumberPrediction, threshold: Tensor) -> Boxes:
        if (units := self._one_sided_units(prediction)) is None:
            return super().region(prediction, threshold)
        box, side = self._shortest(prediction, units)
        grown = _grown(box, threshold[:, None])
        core = box.lower.where(side < 0, box.upper.where(side > 0, (box.lower + box.upper) / 2))
        return Boxes(grown.lower.minimum(core), grown.upper.maximum(core))

    def _one_sided_units(self, prediction: NumberPrediction) -> Units | None:
        """Return the target's units if intervals may be one-sided, and otherwise None."""
        own = prediction.distribution
        if not self.one_sided or not isinstance(own, Decoded) or prediction.mean.shape[1] > 1:
            return None
        return own.units if any(own.units.reached) else None

    def _shortest(self, prediction: NumberPrediction, units: Units) -> tuple[Boxes, Tensor]:
        """Return the proposal, and the bound that it starts at: -1 lower, 1 upper, 0 neither."""
        alpha, (at_low, at_high) = self.alpha, units.reached
        levels = torch.tensor([alpha / 2, 1 - alpha / 2, alpha, 1 - alpha], dtype=torch.float64)
        lower, upper, start, end = _unrounded(prediction).quantiles(levels).unbind(1)
        down = at_low & (end - units.low <= upper - lower)
        up = at_high & (units.high - start <= (end - units.low).where(down, upper - lower))
        lower = start.where(up, units.low.where(down, lower))
        upper = units.high.where(up, end.where(down, upper))
        return Boxes(lower, upper), torch.where(up, 1, -down.long())


@dataclass(frozen=True, kw_only=True)
class Density(NumberScore):
    """-p(y | x): the smallest regions.

    For several targets it is -log p(y | x), or if the model has only draws, the distance to the
    nearest. For one, the density is the distribution's histogram, so a region is exactly the y that
    score low enough. The mode's cell scores -∞, and is in every region. Beyond the histogram, where
    the density is nil, the score is the distance to it.
    """

    needs_distribution: ClassVar[bool] = True

    def __call__(self, prediction: NumberPrediction, y: Tensor) -> Tensor:
        if density := _joint_density(prediction):
            return _below(density, 0.0, y)
        if y.shape[1] > 1:
            return nearest_distance(_distribution(prediction).draws, y, self._units(prediction))
        edges, scores = _cells(prediction)
        cell = torch.searchsorted(edges, y.contiguous(), right=True)
        beyond = torch.maximum(edges[:, :1] - y, y - edges[:, -1:]).clamp(min=0)
        return (pad(scores, (1, 1)).gather(1, cell) + beyond)[:, 0]

    def region(
        self, prediction: NumberPrediction, threshold: Tensor
    ) -> Intervals | Balls | LevelSets:
        if density := _joint_density(prediction):
            return _level_sets(density, 0.0, threshold)
        if prediction.mean.shape[1] > 1:
            draws = _distribution(prediction).draws
            return Balls(draws, threshold, self._units(prediction), prediction.keys)
        (edges, scores), threshold = _cells(prediction), threshold[:, None]
        reach = threshold.clamp(min=0)
        reach = reach + 1e-15 * (reach + edges[:, :1].abs() + edges[:, -1:].abs())  # for rounding
        edges = torch.cat([edges[:, :1] - reach, edges, edges[:, -1:] + reach], 1)
        return Intervals(edges, pad(scores, (1, 1)) <= threshold)


@dataclass(frozen=True, kw_only=True)
class HighestDensity(NumberScore):
    """log t(x) - log p(y | x), where the model gives {y: p(y | x) ≥ t(x)} the mass 1 - alpha.

    Each row has its own level, so easy and hard rows are covered alike. It is for several targets.
    """

    needs_distribution: ClassVar[bool] = True

    def __call__(self, prediction: NumberPrediction, y: Tensor) -> Tensor:
        return _below(*self._reference(prediction), y)

    def region(self, prediction: NumberPrediction, threshold: Tensor) -> LevelSets:
        return _level_sets(*self._reference(prediction), threshold)

    def _reference(self, prediction: NumberPrediction) -> tuple[JointDensity, Tensor]:
        if (density := _joint_density(prediction)) is None:
            raise UnsuitableError(
                "score=hdr needs the joint density of several targets, which this model lacks. Use "
                "score=quantile, or train model=card with denoiser=auto on several targets."
            )
        return density, density.usual_level(self.alpha)


def _grown(box: Boxes, margin: Tensor) -> Boxes:
    """Widen a box, a little extra so that rounding excludes no y that scores the threshold."""
    margin = margin + 1e-15 * (margin.abs() + box.lower.abs() + box.upper.abs())
    return Boxes(box.lower - margin, box.upper + margin)


def _unrounded(prediction: NumberPrediction) -> Distribution:
    """Return the distribution before counts are rounded, since tied scores would over-cover."""
    own = _distribution(prediction)
    return own.unrounded if isinstance(own, Decoded) and own.units.whole else own


def _joint_density(prediction: NumberPrediction) -> JointDensity | None:
    own = prediction.distribution
    if isinstance(own, Decoded) and isinstance(own.base, Joint):
        return JointDensity(own.base, own.units)
    return None


def _below(density: JointDensity, reference: Tensor | float, y: Tensor) -> Tensor:
    """Return how far log p(y | x) is below the `reference`, or -∞ around the mode."""
    log_density = density.at(y)
    return (reference - log_density).where(log_density < density.core[1], -math.inf)


def _level_sets(density: JointDensity, reference: Tensor | float, threshold: Tensor) -> LevelSets:
    level = (reference - threshold).minimum(density.core[1])
    return LevelSets(density, level - 1e-11 * (1 + level.abs()))  # for rounding


def _distribution(prediction: NumberPrediction) -> Distribution:
    assert prediction.distribution is not None
    return prediction.distribution


def _cells(prediction: NumberPrediction) -> tuple[Tensor, Tensor]:
    """Return the histogram's edges, shape (n, G + 1), and its cells' scores, shape (n, G)."""
    edges, density = _distribution(prediction).histogram
    return edges, (-density).scatter(1, density.argmax(1, keepdim=True), -math.inf)
