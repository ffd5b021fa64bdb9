"""Scores for numbers: how far y lies outside a box that the model proposes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cardcp.conformal.regions import Boxes
from cardcp.prediction import NumberPrediction, Task


@dataclass(frozen=True, kw_only=True)
class BoxScore(ABC):
    """max(lower - y, y - upper). Several targets take the largest, each in units of its error.

    A box is never empty: one that the threshold would turn inside out shrinks to its midpoint.
    """

    alpha: float
    empty: str = "never"
    task: ClassVar[Task] = "regression"

    @abstractmethod
    def proposal(self, prediction: NumberPrediction) -> Boxes:
        """Return the box that calibration then widens or narrows."""

    def __call__(self, prediction: NumberPrediction, y: Tensor) -> Tensor:
        box = self.proposal(prediction)
        return (torch.maximum(box.lower - y, y - box.upper) / _units(prediction)).amax(1)

    def region(self, prediction: NumberPrediction, threshold: Tensor) -> Boxes:
        box = self.proposal(prediction)
        margin, middle = threshold[:, None] * _units(prediction), (box.lower + box.upper) / 2
        # A y whose score equals the threshold must stay inside, however the sums round.
        margin = margin + 1e-15 * (margin.abs() + box.lower.abs() + box.upper.abs())
        return Boxes((box.lower - margin).minimum(middle), (box.upper + margin).maximum(middle))


@dataclass(frozen=True, kw_only=True)
class Residual(BoxScore):
    """|y - f(x)|: the same width for every row."""

    needs_distribution: ClassVar[bool] = False

    def proposal(self, prediction: NumberPrediction) -> Boxes:
        return Boxes(prediction.mean, prediction.mean)


@dataclass(frozen=True, kw_only=True)
class Quantile(BoxScore):
    """max(q_lo(x) - y, y - q_hi(x)), with alpha shared out over both tails of every target."""

    needs_distribution: ClassVar[bool] = True

    def proposal(self, prediction: NumberPrediction) -> Boxes:
        assert prediction.distribution is not None
        tail = self.alpha / (2 * prediction.mean.shape[1])
        levels = torch.tensor([tail, 1 - tail], dtype=torch.float64)
        return Boxes(*prediction.distribution.quantiles(levels).unbind(1))


def _units(prediction: NumberPrediction) -> Tensor:
    """Relative to the first target, so that a lone target's scores are in its own units."""
    return prediction.error_scale / prediction.error_scale[0]
