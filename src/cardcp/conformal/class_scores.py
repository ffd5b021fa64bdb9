"""Scores for classes. Each is a formula of a row's sorted probabilities and of one u ~ U(0, 1)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cardcp.conformal.regions import LabelSets
from cardcp.errors import check_count, check_number
from cardcp.prediction import ClassPrediction, Task
from cardcp.randomness import RowRandom

TIE_BREAK = 1e-12  # the size of the seeded noise that parts equal probabilities


@dataclass(frozen=True, kw_only=True)
class ClassScore(ABC):
    """Turns a formula into scores and sets.

    Attributes:
        alpha: The share of misses allowed.
        empty: `never` scores the top class -∞ before calibration, so coverage stays exact. `pad`
            adds it to empty sets afterwards, which over-covers. `allow` leaves them empty.
    """

    alpha: float
    empty: str = "never"
    task: ClassVar[Task] = "classification"
    needs_distribution: ClassVar[bool] = False

    @abstractmethod
    def formula(self, p: Tensor, u: Tensor) -> Tensor:
        """Score falling probabilities `p`, shape (n, C), with `u` of shape (n, 1)."""

    def __call__(self, prediction: ClassPrediction, y: Tensor) -> Tensor:
        return self._all_scores(prediction).gather(1, y[:, None])[:, 0]

    def region(self, prediction: ClassPrediction, threshold: Tensor) -> LabelSets:
        scores = self._all_scores(prediction)
        members = scores <= threshold[:, None]
        if self.empty == "pad":
            members.scatter_(1, scores.argmin(1, keepdim=True), True)
        return LabelSets(members)

    def _all_scores(self, prediction: ClassPrediction) -> Tensor:
        random = RowRandom(prediction.keys, "score")
        u, p = random.uniform(1), prediction.logits.double().softmax(1)
        p, order = (p + TIE_BREAK * random.uniform(p.shape[1])).sort(1, descending=True)
        scores = self.formula(p, u)
        if self.empty == "never":
            scores[:, 0] = -math.inf
        return torch.empty_like(scores).scatter(1, order, scores)


@dataclass(frozen=True, kw_only=True)
class LAC(ClassScore):
    """1 - p_y: the smallest sets on average."""

    def formula(self, p: Tensor, u: Tensor) -> Tensor:
        return 1 - p


@dataclass(frozen=True, kw_only=True)
class APS(ClassScore):
    """The mass of the classes ranked above y, plus u · p_y."""

    def formula(self, p: Tensor, u: Tensor) -> Tensor:
        return p.cumsum(1) - (1 - u) * p


@dataclass(frozen=True, kw_only=True)
class RAPS(ClassScore):
    """APS + penalty · max(0, rank(y) - k_reg), which keeps a long tail of classes out."""

    penalty: float
    k_reg: int

    def __post_init__(self) -> None:
        check_number("score.penalty", self.penalty, zero=True)
        check_count("score.k_reg", self.k_reg, least=0)

    def formula(self, p: Tensor, u: Tensor) -> Tensor:
        ranks = torch.arange(1, p.shape[1] + 1).to(p)
        return p.cumsum(1) - (1 - u) * p + self.penalty * (ranks - self.k_reg).clamp(min=0)
