"""The methods with plain thresholds: split CP, its classwise form, and no calibration."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.conformal.base import Method
from cardcp.conformal.class_scores import APS, ClassScore
from cardcp.conformal.density_ratio import ratio
from cardcp.conformal.number_scores import Quantile
from cardcp.conformal.regions import Region
from cardcp.conformal.threshold import rank, rows_needed, threshold
from cardcp.conformal.weighted import WeightedScores, effective_rows
from cardcp.errors import CardcpError, UnsuitableError, warn
from cardcp.prediction import ClassPrediction, NumberPrediction, Prediction, Task

FEWEST_EFFECTIVE_ROWS = 100  # with fewer, coverage at 90% varies by over 3 points


@dataclass
class SplitCP(Method):
    """One threshold for all rows. It covers an exchangeable row with probability ≥ 1 - alpha.

    If the rows have segments or weights, the threshold is that of `WeightedScores`.
    """

    _takes_context: ClassVar[bool] = True

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        prediction, y = self.tune_score(prediction, y)
        self.state = self._state_from("threshold", self.score(prediction, y), prediction)

    def predict(self, prediction: Prediction) -> Region:
        return self.score.region(prediction, self._cutoffs("threshold", prediction))

    def p_values(self, prediction: ClassPrediction) -> Tensor:
        self._check_new_rows(prediction)
        table, weights = self._weighted_scores(prediction)
        return table.p_values(self._statistics(prediction), weights, prediction.segments)

    def _statistics(self, prediction: ClassPrediction) -> Tensor:
        """Return the value of every class that `p_values` ranks, shape (n, C). Here, its score."""
        assert isinstance(self.score, ClassScore)
        return self.score._all_scores(prediction)

    def _state_from(self, name: str, values: Tensor, split: Prediction) -> dict[str, Tensor]:
        """Return the state that `_cutoffs` reads, given a value for each row of the `split`.

        It holds their conformal quantile under `name`, the values sorted within each segment as
        `ranked`, and any weights as `row_weights`.
        """
        weights, alpha = self._weights(split), self.score.alpha
        table = WeightedScores.of(
            values, torch.ones_like(values) if weights is None else weights, split.segments
        )
        self.segments = dict(table.counts)
        self._warn_of_small(self.segments)
        state = {name: self.threshold(values), "ranked": table.scores}
        if weights is None:
            return state
        enough = min(max(FEWEST_EFFECTIVE_ROWS, 2 * rows_needed(alpha)), 0.9 * len(weights))
        if (effective := effective_rows(weights)) < enough:
            warn(
                f"The weights leave {effective:.0f} effective rows of {len(weights):,}. With true "
                "weights coverage holds on average, but it varies widely, and heavy rows keep "
                "every value of y. Label more rows that are like the new ones."
            )
        return state | {"row_weights": table.weights}

    def _cutoffs(self, name: str, prediction: Prediction) -> Tensor:
        """Return the conformal quantile for each new row, shape (n,)."""
        self._check_new_rows(prediction)
        keys, segments = prediction.keys, prediction.segments
        if "row_weights" not in self.state:
            if segments is None:
                return self.state[name].to(keys.device).expand(keys.shape)
            return self._segment_cutoffs()[segments.places([*self.segments])].to(keys.device)
        table, weights = self._weighted_scores(prediction)
        found = table.thresholds(weights, prediction.segments, self.score.alpha)
        if found.isposinf().any():
            warn(
                "Some rows weigh too much beside the calibration rows, so they keep every value of "
                "y. Calibrate on more rows that are like them."
            )
        return found

    def _segment_cutoffs(self) -> Tensor:
        """Return each segment's conformal quantile, and last +∞, for a segment that is new."""
        places, start = [], 0
        for n in self.segments.values():  # each segment's values are already sorted
            k = rank(n, self.score.alpha)
            places.append(start + k - 1 if k <= n else -1)
            start += n
        return pad(self.state["ranked"], (0, 1), value=math.inf)[torch.tensor([*places, -1])]

    def _weighted_scores(self, prediction: Prediction) -> tuple[WeightedScores, Tensor]:
        """Return the calibration split's values, and the weights of these new rows."""
        values, weights = _ranked_values(self), self._weights(prediction)
        known = self.state.get("row_weights", torch.ones_like(values))
        ones = torch.ones_like(prediction.keys, dtype=torch.float64)
        return WeightedScores(values, known, self.segments), ones if weights is None else weights

    def _weights(self, prediction: Prediction) -> Tensor | None:
        if not self.shift_state:
            return prediction.weights
        if prediction.weights is not None or prediction.inputs is None:
            raise CardcpError("shift estimates weights from the rows' inputs. Give no weights.")
        return ratio(self.shift_state, prediction.inputs)

    def _check_new_rows(self, prediction: Prediction) -> None:
        """Require segments and weights just if calibration had them. Warn of small segments."""
        for name, had, given in (
            ("by", bool(self.segments), prediction.segments),
            ("weights", "row_weights" in self.state and not self.shift_state, prediction.weights),
        ):
            if had == (given is None):
                was, remedy = ("had", "Pass it here too") if had else ("had no", "Leave it out")
                raise CardcpError(f"Calibration {was} {name}=. {remedy}, or calibrate again.")
        if prediction.segments is not None:
            self._warn_of_small({*prediction.segments.names.tolist()})

    def _warn_of_small(self, names: Iterable[str]) -> None:
        needed = rows_needed(self.score.alpha)
        if small := sorted(name for name in names if self.segments.get(name, 0) < needed):
            shown = ", ".join(f"{name!r} has {self.segments.get(name, 0)}" for name in small[:5])
            warn(
                f"alpha={self.score.alpha} needs {needed} calibration rows a segment, but {shown}"
                f"{', and more have too few' * (len(small) > 5)}. Rows of small or new segments "
                "keep every value of y. Merge rare segments into one, or calibrate on more rows."
            )


def _ranked_values(method: Method) -> Tensor:
    if "ranked" not in method.state:
        raise CardcpError("This calibrator was saved without its scores. Calibrate again.")
    return method.state["ranked"]


@dataclass
class Classwise(Method):
    """Split CP within each class, so that the guarantee holds for every class."""

    _recalibration_share: ClassVar[float] = 1 / 3

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        if task != "classification":
            raise UnsuitableError("method=classwise is for classification. Use method=cp or ncp.")
        super().check_fits(task, has_distribution)

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        assert isinstance(prediction, ClassPrediction)
        alpha, (split, y) = self.score.alpha, self.tune_score(prediction, y)
        counts = y.bincount(minlength=prediction.logits.shape[1])
        by_class = self.score(split, y)[y.argsort()].split(counts.tolist())
        self.state = {"thresholds": torch.stack([threshold(scores, alpha) for scores in by_class])}
        self.state |= {"ranked": torch.cat([each.sort()[0] for each in by_class]), "counts": counts}
        if short := int((counts < rows_needed(alpha)).sum()):
            warn(
                f"alpha={alpha} needs at least {rows_needed(alpha)} calibration rows a class. "
                f"{short} of {len(counts)} classes have fewer, so they are in every set."
            )

    def predict(self, prediction: Prediction) -> Region:
        assert isinstance(prediction, ClassPrediction)
        values = self.state["thresholds"].to(prediction.keys.device)
        return self.score.region(prediction, values.expand_as(prediction.logits))

    def p_values(self, prediction: ClassPrediction) -> Tensor:
        assert isinstance(self.score, ClassScore)
        scores = self.score._all_scores(prediction).T.contiguous()
        by_class = _ranked_values(self).to(scores).split(self.state["counts"].tolist())
        below = torch.stack([*map(torch.searchsorted, by_class, scores)], 1)
        total = self.state["counts"].to(scores) + 1
        return (total - below) / total


@dataclass
class Naive(Method):
    """The model's own probabilities or quantiles: no calibration, no guarantee and no score.

    It takes classes until their mass reaches 1 - alpha, or the model's own central interval.
    """

    @property
    def guaranteed(self) -> bool:
        return False

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        super().check_fits(task, has_distribution)
        if task not in ("regression", "classification"):
            raise UnsuitableError(
                f"method=naive is not for {task}. Use method=cp, or method=risk for several labels."
            )
        if task == "regression" and not has_distribution:
            raise UnsuitableError(
                "method=naive needs the model's own interval, and these predictions are only "
                "points. Use method=cp, or model=card."
            )

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        """There is nothing to learn, unless the probabilities are to be recalibrated."""
        self._check_context(prediction)
        if self._recalibrates(prediction):
            self._split(prediction, y, 0)

    def predict(self, prediction: Prediction) -> Region:
        alpha = self.score.alpha
        if isinstance(prediction, NumberPrediction):
            return Quantile(alpha=alpha).proposal(prediction)
        assert isinstance(self.score, ClassScore) and isinstance(prediction, ClassPrediction)
        score = _MassAbove(alpha=alpha, temperature=self.score.temperature or 1.0)
        score = score._holding(self.score._learned)
        reached = 1 - alpha - 1e-6  # probabilities have single precision
        return score.region(prediction, prediction.logits.new_full((len(prediction),), reached))


class _MassAbove(APS):
    """The total probability of the classes that rank above y."""

    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        return p.cumsum(1) - p
