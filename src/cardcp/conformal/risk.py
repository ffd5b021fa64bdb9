"""Calibrated sets for several labels a row. Shapes: n rows, L labels."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cardcp.conformal.base import Method
from cardcp.conformal.scores import Score
from cardcp.errors import UnsuitableError
from cardcp.prediction import LabelPrediction, Prediction, Task


@dataclass(frozen=True)
class KeptLabels:
    """Which labels are in each row's set: a mask of shape (n, L).

    Attributes:
        by_share: Whether the guarantee is for the share of true labels held, not for all of them.
    """

    members: Tensor
    by_share: bool = False

    @property
    def size(self) -> Tensor:
        return self.members.sum(1).double()

    def covers(self, y: Tensor) -> Tensor:
        """Return whether the set holds every true label."""
        return self.missed(y) == 0

    def missed(self, y: Tensor) -> Tensor:
        """Return the share of each row's true labels that its set lacks: 0 if it has none."""
        return (y.bool() & ~self.members).sum(1).double() / y.sum(1).clamp(min=1)


@dataclass(frozen=True, kw_only=True)
class WorstLabel(Score):
    """V(x, y) = -logit of the least likely true label. A set is the labels above a threshold."""

    task: ClassVar[Task] = "multilabel"

    def __call__(self, prediction: LabelPrediction, y: Tensor) -> Tensor:
        return (-prediction.logits.double()).where(y.bool(), -torch.inf).amax(1)

    def region(self, prediction: LabelPrediction, threshold: Tensor) -> KeptLabels:
        return KeptLabels(-prediction.logits.double() <= threshold[:, None])

    def fallback_features(self, prediction: LabelPrediction) -> Tensor:
        return prediction.probabilities


@dataclass
class RiskControl(Method):
    """Conformal risk control (Angelopoulos et al., 2024) of the share of true labels missed.

    The threshold is the least at which the n calibration rows' shares L_i have
    (Σ L_i + 1) / (n + 1) ≤ alpha. A new exchangeable row then has E[L] ≤ alpha.
    """

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        if task != "multilabel":
            raise UnsuitableError("method=risk is for several labels a row. Use method=cp or ncp.")
        super().check_fits(task, has_distribution)

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        split, y = self.tune_score(prediction, y)
        budget = self.score.alpha * (len(y) + 1) - 1 + 1e-9  # a sum that equals it is allowed
        if budget < 0:
            self.state = {"threshold": self.threshold(self.score(split, y))}  # +∞, and a warning
            return
        scores, order = (-split.logits.double()[y.bool()]).sort(descending=True)
        shares = (y.double() / y.sum(1, keepdim=True))[y.bool()][order]
        needed = torch.cat([scores[shares.cumsum(0) > budget], scores.new_tensor([-torch.inf])])
        self.state = {"threshold": needed[0].clone()}

    def predict(self, prediction: Prediction) -> KeptLabels:
        assert isinstance(prediction, LabelPrediction)
        return KeptLabels(-prediction.logits.double() <= self.state["threshold"], by_share=True)
