"""The score of a forecast, whose regions are bands for each step and for the whole path.

The draws give a quantity's median and its central 1 - alpha range. Its score is the distance from
the median, in units of the distance to that end of the range. So 1 is the model's own band, and one
threshold serves series of any size. A window has a score for each value of its horizon, for each
summary of each target, and for the whole path, which is the greatest of its values' scores.

Shapes: n windows, N draws, H steps, d targets.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from cardcp.conformal.regions import Boxes
from cardcp.conformal.scores import Score
from cardcp.conformal.support import rounded_inwards
from cardcp.prediction import PathPrediction, Scales, Task

SUMMARIES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


class Spread(NamedTuple):
    """Medians, and the distances from them to either end of a central range: each (n, any)."""

    middle: Tensor
    below: Tensor
    above: Tensor

    @classmethod
    def of(cls, draws: Tensor, alpha: float) -> Self:
        """Measure draws of shape (n, N, any). The distances stay above 0 where draws tie."""
        low, middle, high = quantiles(draws, [alpha / 2, 0.5, 1 - alpha / 2])
        least = (draws - middle[:, None]).abs().mean(1) / 4 + 1e-12 * middle.abs() + 1e-100
        return cls(middle, (middle - low).maximum(least), (high - middle).maximum(least))

    def scores(self, values: Tensor) -> Tensor:
        """Return the scores of values of shape (n, any) or (N, n, any), in the same shape."""
        under, over = self.middle - values, values - self.middle
        return torch.maximum(under / self.below, over / self.above)

    def ends(self, threshold: Tensor) -> Boxes:
        """Return the intervals for a threshold, slightly widened against rounding errors."""
        threshold = threshold * (1 + 1e-12)
        return Boxes(self.middle - threshold * self.below, self.middle + threshold * self.above)


@dataclass(frozen=True)
class Bands:
    """`step` and `path` have ends of shape (n, H d), and each of the `summaries` (n, d)."""

    step: Boxes
    path: Boxes
    summaries: dict[str, Boxes]

    @property
    def hull(self) -> Boxes:
        return self.step

    @property
    def size(self) -> Tensor:
        return (self.step.upper - self.step.lower).mean(1)

    def covers(self, y: Tensor) -> Tensor:
        """Whether the path band holds every value that is known."""
        return ~((y < self.path.lower) | (y > self.path.upper)).any(1)


@dataclass(frozen=True, kw_only=True)
class BandScore(Score):
    """The distance from the draws' median, in units of the distance to the end of their range.

    Scores and thresholds have H d columns, then d for each summary, then one for the path.
    A gap in y has the score NaN.
    """

    task: ClassVar[Task] = "forecast"
    needs_distribution: ClassVar[bool] = True

    def reduced(self, prediction: Any, y: Tensor) -> Any:
        return replace(prediction, scores=self(prediction, y), paths=None, distribution=None)

    def __call__(self, prediction: PathPrediction, y: Tensor) -> Tensor:
        if prediction.scores is not None:
            return prediction.scores
        (steps, reach), (draws, truth) = self._steps(prediction, y), prediction.without_gaps(y)
        summaries = Spread.of(_summaries(draws), self.alpha).scores(_summaries(truth))
        own = steps.scores(y)
        return torch.cat([own, summaries, own.nan_to_num(0).amax(1, keepdim=True) / reach], 1)

    def region(self, prediction: PathPrediction, threshold: Tensor) -> Bands:
        scales, (steps, reach) = prediction.scales, self._steps(prediction, prediction.mean)
        own, summary, whole = threshold.tensor_split([prediction.mean.shape[1], -1], -1)
        ends = Spread.of(_summaries(scales.by_step(prediction.draws)), self.alpha).ends(summary)
        lowers, uppers = (end.chunk(len(SUMMARIES), 1) for end in (ends.lower, ends.upper))
        horizon, summaries = prediction.mean.shape[1] // scales.scale.shape[1], {}
        for name, lower, upper in zip(SUMMARIES, lowers, uppers, strict=True):
            times = horizon if name == "sum" else 1
            bounded = replace(scales, low=times * scales.low, high=times * scales.high)
            summaries[name] = _possible(Boxes(lower, upper), bounded)
        step, path = (_possible(steps.ends(each), scales) for each in (own, whole * reach))
        return Bands(step, path, summaries)

    def own_region(self, prediction: PathPrediction) -> Bands:
        """Return the draws' own bands, with no calibration."""
        columns = prediction.mean.shape[1] + len(SUMMARIES) * prediction.scales.scale.shape[1] + 1
        return self.region(prediction, prediction.mean.new_ones(columns))

    def _steps(self, prediction: PathPrediction, y: Tensor) -> tuple[Spread, Tensor]:
        """Return the `Spread` of each step, and the unit of a whole path's score, shape (n, 1).

        The unit is the 1 - alpha quantile of each drawn path's greatest score outside y's gaps.
        """
        assert prediction.paths is not None
        steps = Spread.of(prediction.paths, self.alpha)
        scores = steps.scores(prediction.paths.transpose(0, 1)) * ~y.isnan()
        greatest = scores.amax(2).T[..., None]
        return steps, quantiles(greatest, [1 - self.alpha])[0].clamp(min=1)


def quantiles(draws: Tensor, levels: list[float]) -> Tensor:
    """Return quantiles of draws, from (n, N, any) to (levels, n, any), at ranks level · (N + 1)."""
    ordered, count = draws.mT.sort().values, draws.shape[1]
    places = (draws.new_tensor(levels) * (count + 1) - 1).clamp(0, count - 1)
    below, above = (ordered[..., each.long()] for each in (places.floor(), places.ceil()))
    return below.lerp(above, places.frac()).movedim(-1, 0)


def _summaries(paths: Tensor) -> Tensor:
    """From (…, H, d) to (…, summaries × d)."""
    return torch.cat([summary(paths, -2) for summary in SUMMARIES.values()], -1)


def _possible(box: Boxes, scales: Scales) -> Boxes:
    """Cut finite bands to the target's bounds, and round them inwards for a whole target."""
    lower, upper = (
        scales.bounded(end).where(end.isfinite(), end) for end in (box.lower, box.upper)
    )
    rounded, whole = rounded_inwards(lower, upper), scales.tiled(scales.whole, lower)
    return Boxes(rounded.lower.where(whole, lower) + 0.0, rounded.upper.where(whole, upper) + 0.0)
