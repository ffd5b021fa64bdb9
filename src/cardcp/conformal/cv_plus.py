"""CV+ (Barber, Candès, Ramdas and Tibshirani 2021): every row both trains and calibrates.

Row i is scored by the model k(i) that did not train on it. A new row's interval ends at the
⌈(n + 1)(1 - alpha)⌉-th smallest of upper_k(i)(x) + V_i, and likewise below. Its set holds each
class whose score under k(i) exceeds V_i for fewer rows than that (Romano, Sesia and Candès 2020).
Coverage is at least 1 - 2 alpha - √(2/n), and in practice 1 - alpha.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.base import Labelled, Method
from cardcp.conformal.class_scores import ClassScore
from cardcp.conformal.number_scores import BoxScore, Quantile
from cardcp.conformal.regions import Boxes, LabelSets, Region
from cardcp.conformal.threshold import rank
from cardcp.errors import UnsuitableError, check_count
from cardcp.prediction import Prediction, Task

NEEDS_FOLDS = "CV+ trains a model for each fold. Use fit_calibrate, or a command without input=."


@dataclass
class CVPlus(Method):
    """CV+ over `folds` models. Every row calibrates, so the score keeps its untuned defaults."""

    folds: int = 5

    def __post_init__(self) -> None:
        check_count("method.folds", self.folds, least=2)

    @property
    def guaranteed(self) -> bool:
        return False  # the proven coverage is only about 1 - 2 alpha

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        super().check_fits(task, has_distribution)
        if not isinstance(self.score, BoxScore | ClassScore):
            raise UnsuitableError(
                "method=cv_plus is for one class a row, or score=quantile or residual. "
                "Use one of those, or method=cp."
            )

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        raise UnsuitableError(NEEDS_FOLDS)

    def predict(self, prediction: Prediction) -> Region:
        raise UnsuitableError(NEEDS_FOLDS)

    def calibrate_folds(self, held_out: Sequence[Labelled]) -> None:
        """Calibrate on each model's prediction for the rows that it held out, with their y."""
        first, y = held_out[0]
        self.score = self.score.tuned(first[:0], y[:0])
        if isinstance(self.score, Quantile):  # the formula moves both ends alike
            self.score = replace(self.score, one_sided=False)
        scores = [self.score(*fold).sort().values for fold in held_out]
        self.state = {"ranked": torch.cat(scores), "counts": torch.tensor([*map(len, scores)])}
        self.n_level = len(self.state["ranked"])
        self.threshold(self.state["ranked"])  # warns of too few rows

    def predict_folds(self, predictions: Sequence[Any]) -> Region:
        """Return the regions of new rows, given each model's prediction for them."""
        score, k = self.score, rank(self.n_level, self.score.alpha)
        scores = self.state["ranked"].split(self.state["counts"].tolist())
        if isinstance(score, ClassScore):
            own = map(score._all_scores, predictions)
            below = torch.stack([*map(torch.searchsorted, scores, own)]).sum(0)
            likeliest = below == below.amin(1, keepdim=True)
            return LabelSets((below < k) | (likeliest & (score.empty != "allow")))

        assert isinstance(score, BoxScore)
        boxes, units = [*map(score.proposal, predictions)], score._units(predictions[0])

        def end(starts: list[Tensor]) -> Tensor:
            if k > self.n_level:
                return torch.full_like(starts[0], math.inf)
            pairs = zip(starts, scores, strict=True)
            ends = [start[:, None] + each[:, None] * units for start, each in pairs]
            return torch.cat(ends, 1).kthvalue(k, 1).values

        lower, upper = -end([-box.lower for box in boxes]), end([box.upper for box in boxes])
        return Boxes(lower.minimum(upper), upper.maximum(lower))
