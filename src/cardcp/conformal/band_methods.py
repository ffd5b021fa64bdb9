"""What `method=cp`, `online` and `naive` mean for a forecast: a threshold for each kind of band.

Windows overlap, and series share their shocks, so they are not exchangeable and coverage is only
approximate.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.bands import BandScore
from cardcp.conformal.base import Method
from cardcp.conformal.methods import Naive, SplitCP
from cardcp.conformal.online import INTERVAL_CREDIT, LAGS, Online, pushed_threshold
from cardcp.conformal.regions import Region
from cardcp.conformal.threshold import rank, rows_needed
from cardcp.errors import UnsuitableError, warn

MISSES = 5  # the fewest misses expected for each threshold, among horizons that do not overlap
CAUTION = 1.5  # standard errors of coverage, by which a band must be too wide to be narrowed


@dataclass
class BandCP(Method):
    """Split CP on each column of `BandScore`. `n_level` counts horizons that do not overlap.

    With few horizons, neighbouring steps pool their scores and share a threshold.
    """

    @property
    def guaranteed(self) -> bool:
        return False

    def calibrate(self, prediction: Any, y: Tensor) -> None:
        self._check_context(prediction)
        self.n_level, scores = len(prediction.horizons.unique()), self.score(prediction, y)
        alpha, (steps, others) = self.score.alpha, scores.tensor_split([y.shape[1]], 1)
        steps = prediction.scales.by_step(steps)
        spans = min(max(1, int(self.n_level * alpha / MISSES)), steps.shape[1])
        thresholds: list[Tensor] = []
        for span in steps.tensor_split(spans, 1):
            pooled = band_thresholds(span.flatten(0, 1), self.n_level, alpha, span.shape[1])
            thresholds.append(pooled.repeat(span.shape[1]))
        thresholds.append(band_thresholds(others, self.n_level, alpha))
        self.state = {"thresholds": torch.cat(thresholds)}
        self.state |= dict.fromkeys(("series", "origins"), torch.zeros(0).long())
        self._note_origins(prediction)

    def predict(self, prediction: Any) -> Region:
        return self.score.region(prediction, self.state["thresholds"])

    def unseen(self, x: Any) -> Tensor:
        return self._latest(x) + x.layout.horizon <= x.indices

    def _latest(self, x: Any) -> Tensor:
        """For each window, return the latest origin of its series that calibration has seen."""
        series, origins = self.state["series"], self.state["origins"]
        places = torch.searchsorted(series, x.series_keys).clamp(max=len(series) - 1)
        return origins[places].where(series[places] == x.series_keys, -(2**62))

    def _note_origins(self, prediction: Any) -> None:
        """Record the latest origin of each series, so that no window is tested or counted twice."""
        if prediction.series is None:  # a prediction made from plain tensors
            return
        origins = torch.cat([self.state["origins"], prediction.origins])
        series = torch.cat([self.state["series"], prediction.series])
        series, places = series.unique(return_inverse=True)
        latest = series.scatter_reduce(0, places, origins, "amax", include_self=False)
        self.state |= {"series": series, "origins": latest}


def band_thresholds(scores: Tensor, distinct: int, alpha: float, pooled: int = 1) -> Tensor:
    """Return each column's conformal quantile, at split CP's rank for this number of windows.

    A threshold under 1 narrows the model's own band. The model learned from a long history, and
    these windows are of one period. So a threshold under 1 is raised by a margin of `CAUTION`
    standard errors of coverage, up to 1.

    Args:
        scores: Shape (windows × `pooled`, any), with NaN for a gap.
        distinct: How many of the windows do not overlap.
        pooled: How many steps of each window share a column.
    """
    windows, counts = len(scores) // pooled, (~scores.isnan()).sum(0)
    if windows < rows_needed(alpha):
        warn(
            f"alpha={alpha} needs at least {rows_needed(alpha)} calibration windows, and there are "
            f"{windows}, so the bands are infinite. Give longer series, or raise alpha."
        )
    ordered = scores.sort(0).values

    def at(places: Tensor) -> Tensor:
        found = ordered.gather(0, places.clamp(1, len(scores))[None] - 1)[0]
        return found.where(places <= counts, math.inf).where(counts > 0, 1)

    known = distinct * counts.clamp(min=1).double() / len(scores)
    level = 1 - alpha + CAUTION * (alpha * (1 - alpha) / known).sqrt()
    plain = at((counts * rank(windows, alpha) + windows - 1) // windows)
    return plain.maximum(at((counts * level).ceil().long()).clamp(max=1))


@dataclass
class OnlineBands(BandCP, Online):
    """Each column's threshold follows its latest scores and excess of misses, as in `Online`."""

    def calibrate(self, prediction: Any, y: Tensor) -> None:
        super().calibrate(prediction, y)
        scores = self.score(prediction, y)
        self.state |= {
            "scores": scores[-self._memory :].float(),
            "push": 0 * scores[0].nan_to_num(0, 0),
            "seen": torch.zeros(1).long(),
            "misses": torch.tensor(0.0).double(),
            "batches": torch.zeros(0).long(),
        }

    def update(self, prediction: Any, y: Tensor, batch: str | None = None) -> None:
        state, alpha, new = self.state, self.score.alpha, self.score(prediction, y)
        misses = (new > state["thresholds"]).double().where(~new.isnan(), math.nan)
        push = state["push"] + (misses - alpha).nansum(0) / max(1 / self.step, LAGS * len(y))
        push = push.clamp(min=-INTERVAL_CREDIT)
        scores = torch.cat([state["scores"], new.float()])[-max(self._memory, len(y)) :]
        latest = scores[-max(self._memory // 3, len(y)) :].double().T
        moved = [
            pushed_threshold(own, alpha, amount)
            if len(own := each[~each.isnan()]) >= rows_needed(alpha)
            else before
            for each, amount, before in zip(latest, push.tolist(), state["thresholds"], strict=True)
        ]
        self.state |= {
            "thresholds": torch.stack(moved).nan_to_num(math.inf, math.inf).clamp(min=0),
            "scores": scores,
            "push": push,
            "seen": state["seen"] + len(y),
            "misses": state["misses"] + misses[:, : y.shape[1]].nanmean(1).sum(),
        }
        self._note_origins(prediction)

    def unlearned(self, x: Any) -> Tensor:
        """Return a mask of the windows whose origins are later than any seen of their series."""
        return self._latest(x) < x.indices


@dataclass
class NaiveBands(Naive):
    """Uncalibrated bands: the central 1 - alpha ranges of the drawn paths."""

    def check_fits(self, task: Any, has_distribution: bool) -> None:
        Method.check_fits(self, task, has_distribution)

    def predict(self, prediction: Any) -> Region:
        assert isinstance(self.score, BandScore)
        return self.score.own_region(prediction)


BAND_METHODS: dict[type, type[Method]] = {SplitCP: BandCP, Online: OnlineBands, Naive: NaiveBands}


def for_bands(asked: type[Method]) -> type[Method]:
    """Return the class that does a method's job for forecasts. A user's own is returned as is."""
    if asked in BAND_METHODS.values() or not asked.__module__.startswith("cardcp."):
        return asked
    if asked not in BAND_METHODS:
        raise UnsuitableError(
            "A forecast's bands need method=cp, online or naive. Use one of them."
        )
    return BAND_METHODS[asked]
