"""Neighborhood Conformal Prediction (Ghosh et al., AAAI 2023).

The threshold at x is a weighted quantile of the scores of reference rows near Φ(x). The paper
searches for the quantile's level. That search is split CP on

    u(x, y) = Σ_j p_j(x) · 1[V_j < V(x, y)],

so with reference rows that are not in the calibration split, the guarantee is that of split CP.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cardcp.conformal.base import Labelled
from cardcp.conformal.kernels import MISSES, Kernel, Trial
from cardcp.conformal.limits import check_size
from cardcp.conformal.methods import SplitCP
from cardcp.conformal.neighbourhoods import CACHED_CELLS, Neighbourhoods, Reference, grid_of
from cardcp.conformal.regions import Region
from cardcp.conformal.threshold import FEWEST_ROWS_TO_TUNE
from cardcp.errors import CardcpError, check_count, check_number, warn
from cardcp.prediction import ClassPrediction, Prediction
from cardcp.randomness import derive_seed
from cardcp.words import check_word

FEWEST_ROWS = 1000  # below this, splitting the rows costs more than neighbourhoods gain
MOST_REFERENCE_ROWS = 5000  # every other row is measured against them all
ROWS_PER_NEIGHBOUR = 10  # a large k raises that limit, so that its neighbours are still near


@dataclass
class NCP(SplitCP):
    """Splits the rows into reference rows, which are the neighbours, and the calibration split.

    All tuning uses the reference rows. They are half the rows, up to a limit that keeps the time
    linear in the rows.

    Attributes:
        k: How many neighbours get weight, with `exponential` weighting.
        bandwidth: The paper's λ_L. Those weights are exp(-distance / bandwidth).
        radius: The distance within which `ball` weighting weighs rows equally.
        weighting: `exponential` or `ball`. The keys above imply it. Without them it is tuned.
        exact: False gives the paper's form, in which the calibration split is also the
            reference, each row leaving itself out. It has no finite-sample guarantee.
    """

    k: int | None = None
    bandwidth: float | None = None
    radius: float | None = None
    weighting: str | None = None
    exact: bool = True
    _recalibration_share: ClassVar[float] = 0.4

    def __post_init__(self) -> None:
        if self.k is not None:
            check_count("method.k", self.k)
        for name in ("bandwidth", "radius"):
            if getattr(self, name) is not None:
                check_number(f"method.{name}", getattr(self, name))
        if self.weighting is not None:
            check_word("method.weighting", self.weighting)
        elif self.radius and (self.k or self.bandwidth):
            raise CardcpError(
                "method.radius is for a ball, and k and bandwidth for exponential weights. "
                "Leave some out, or choose with method.weighting."
            )
        elif self.radius or self.k or self.bandwidth:
            self.weighting = "ball" if self.radius else "exponential"
        if not isinstance(self.exact, bool):
            raise CardcpError(f"method.exact is {self.exact!r}. Set it to true or false.")

    @property
    def guaranteed(self) -> bool:
        return super().guaranteed and (self.exact or self.fell_back is not None)

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.weighting, self.k, self.bandwidth, self.radius)

    @property
    def _most_reference_rows(self) -> int:
        k = self.k or math.ceil(MISSES[0] / self.score.alpha)
        return max(MOST_REFERENCE_ROWS, ROWS_PER_NEIGHBOUR * k)

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        n = len(y)
        if self.grouped:
            self.fell_back = "a row's neighbours would be of its own group, and a new row's are not"
        elif n < FEWEST_ROWS and not self.kernel.has_extent:
            self.fell_back = f"it needs {FEWEST_ROWS:,} calibration rows to tune itself"
        if self.fell_back:
            super().calibrate(prediction, y)
            return

        tunes = n >= FEWEST_ROWS_TO_TUNE and not self.kernel.is_complete
        spare = n // 3 if tunes or self.score.wants_tuning(prediction) else 0
        wanted = min(n // 2, self._most_reference_rows) if self.exact else spare
        aside, split = self._split(prediction, y, wanted)
        reference = aside if self.exact else split
        if len(reference[1]) < 2:
            self.fell_back = "there are too few rows to have neighbours"
        elif tunes and len(aside[1]) >= 2:
            self._choose_kernel(aside, tune=True)
        elif not self.kernel.is_complete:
            self._choose_kernel(reference, tune=False)

        if self.fell_back:
            self.state = self._state_from("threshold", self.score(*split), split[0])
            return
        order, features, scores = self._by_score(reference)
        self.state = {"features": features, "scores": scores, "grid": grid_of(features)}
        own = None if self.exact else torch.arange(len(scores), device=scores.device)
        if self.exact:
            features, scores = self._features(split[0]), self.score(*split)
        levels = self._locally(Neighbourhoods.level, scores, features, own)
        ranked = split[0] if self.exact else split[0][order]
        self.state |= self._state_from("level", levels, ranked)
        if self.state["level"] == 1:
            warn(
                "NCP's neighbourhoods are too small for this alpha, so every value of y is kept. "
                "Raise k, bandwidth or radius, or leave them to be tuned."
            )

    def predict(self, prediction: Prediction) -> Region:
        if self.fell_back:
            return super().predict(prediction)
        return self.score.region(prediction, self.thresholds(prediction))

    def thresholds(self, prediction: Prediction) -> Tensor:
        """Return the threshold at each row, shape (n,)."""
        features, levels = self._features(prediction), self._cutoffs("level", prediction)[:, None]
        return self._locally(Neighbourhoods.threshold, levels, features)

    def _statistics(self, prediction: ClassPrediction) -> Tensor:
        scores = super()._statistics(prediction)
        if self.fell_back:
            return scores
        return self._locally(Neighbourhoods.levels, scores, self._features(prediction))

    def _choose_kernel(self, rows: Labelled, *, tune: bool) -> None:
        """Tune the kernel on `rows`, or else take a default from their distances alone."""
        order, features, scores = self._by_score(rows)
        trial = Trial(features, scores, self.score.alpha, derive_seed(self.seed, "trial"))
        if tune:
            tried = rows[0][order[trial.rows]]
            kernel, gains = trial.best(
                self.kernel, lambda each: self.score.region(tried, each).size.mean().item()
            )
            if not gains and not self.kernel.has_extent:
                self.fell_back = "no neighbourhood gave smaller regions on the tuning rows"
                return
        else:
            kernel = next(trial.options(self.kernel))
        self.weighting, self.k, self.bandwidth, self.radius = astuple(kernel)

    def _features(self, prediction: Prediction) -> Tensor:
        given = prediction.features
        features = self.score.fallback_features(prediction) if given is None else given
        check_size("A feature of NCP" if given is not None else "A prediction", features)
        return features

    def _by_score(self, rows: Labelled) -> tuple[Tensor, Tensor, Tensor]:
        """Return the order of rising scores, and the features and the scores in that order."""
        scores, order = self.score(*rows).sort(stable=True)
        return order, self._features(rows[0])[order], scores

    def _locally(
        self,
        function: Callable[[Neighbourhoods, Tensor], Tensor],
        values: Tensor,
        features: Tensor,
        own: Tensor | None = None,
    ) -> Tensor:
        """Apply a method of `Neighbourhoods` to each row's values, in that row's neighbourhood.

        The result is allocated once: small parts kept between large slices fragment the heap.
        """
        stored = {key: value.to(features.device) for key, value in self.state.items()}
        reference = Reference(stored["features"], stored["scores"], stored["grid"])
        for rows, candidates in reference.candidates(features, own, CACHED_CELLS):
            part = function(self.kernel.weigh(candidates), values[rows])
            if not rows.start:
                result = part.new_empty(len(values), *part.shape[1:])
            result[rows] = part
        return result
