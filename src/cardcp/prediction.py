"""What every model hands over, and all that calibration, metrics and plots ever see.

Shapes: n rows, d targets, C classes, N draws. Numbers are float64, in the target's own units.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import torch
from torch import Tensor

Task = Literal["regression", "classification"]


class Distribution(Protocol):
    """p(y | x) for each of n rows."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the distributions of all the parts' rows, in order."""

    @property
    def mean(self) -> Tensor:
        """Shape (n, d)."""

    @property
    def draws(self) -> Tensor:
        """Independent draws, shape (n, N, d)."""

    @property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """For one target: cells' edges, shape (n, G + 1), and their densities, shape (n, G)."""

    def __getitem__(self, rows: Tensor | slice) -> "Distribution":
        """Return the distributions of some rows."""

    def quantiles(self, levels: Tensor) -> Tensor:
        """Return each target's quantiles at q levels, shape (n, q, d)."""

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log of the joint density at `y`, shape (n, d), as shape (n,)."""


@dataclass(frozen=True)
class NumberPrediction:
    """A prediction of one or several numbers.

    Attributes:
        mean: The point prediction, shape (n, d).
        keys: The source of each row's random numbers, shape (n,).
        error_scale: Each target's root mean square error on held-out training rows, shape (d,).
        distribution: None for a point predictor.
        prior_mean: f_φ(x), shape (n, d).
        features: Φ(x), shape (n, any).
    """

    mean: Tensor
    keys: Tensor
    error_scale: Tensor | None = None
    distribution: Distribution | None = None
    prior_mean: Tensor | None = None
    features: Tensor | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> "NumberPrediction":
        rest = (_take(each, rows) for each in (self.distribution, self.prior_mean, self.features))
        return NumberPrediction(self.mean[rows], self.keys[rows], self.error_scale, *rest)


@dataclass(frozen=True)
class ClassDraws:
    """Draws y_0 of the one-hot label, shape (n, N, C), and the τ that makes them probabilities."""

    y0: Tensor
    temperature: float = 1.0

    @property
    def closeness(self) -> Tensor:
        """-(y_0 - 1)², shape (n, N, C)."""
        return -(self.y0 - 1).square()

    @property
    def probabilities(self) -> Tensor:
        """softmax(-(y_0 - 1)² / τ), shape (n, N, C)."""
        return (self.closeness / self.temperature).softmax(-1)

    @property
    def votes(self) -> Tensor:
        """How many draws lie closest to each class, shape (n, C)."""
        winners = self.closeness.argmax(-1)
        counts = winners.new_zeros(len(winners), self.y0.shape[-1])
        return counts.scatter_add(1, winners, winners.new_ones(winners.shape))


@dataclass(frozen=True)
class ClassPrediction:
    """A prediction of a class.

    Attributes:
        logits: Shape (n, C).
        keys: The source of each row's random numbers, shape (n,).
        vote: The predicted class, shape (n,), if it is not simply the largest logit.
        draw: Makes the draws, which few callers need. None if the model has none.
        prior_logits: f_φ's logits, shape (n, C).
        features: Φ(x), shape (n, any).
    """

    logits: Tensor
    keys: Tensor
    vote: Tensor | None = None
    draw: Callable[[], ClassDraws] | None = None
    prior_logits: Tensor | None = None
    features: Tensor | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Tensor | slice) -> "ClassPrediction":
        """Return what calibration reads of some rows: their logits, keys and features."""
        features = _take(self.features, rows)
        return ClassPrediction(self.logits[rows], self.keys[rows], features=features)

    @property
    def label(self) -> Tensor:
        """The predicted class, shape (n,)."""
        return self.logits.argmax(1) if self.vote is None else self.vote


Prediction = NumberPrediction | ClassPrediction


def joined(parts: Sequence[Any]) -> Prediction:
    """Undo slicing: return what calibration reads of all the parts' rows, in order."""

    def column(name: str) -> Any:
        values = [getattr(part, name) for part in parts]
        if values[0] is None:
            return None
        return torch.cat(values) if isinstance(values[0], Tensor) else values[0].joined(values)

    if isinstance(parts[0], ClassPrediction):
        return ClassPrediction(column("logits"), column("keys"), features=column("features"))
    rest = map(column, ("distribution", "prior_mean", "features"))
    return NumberPrediction(column("mean"), column("keys"), parts[0].error_scale, *rest)


def _take(values: Any, rows: Tensor | slice) -> Any:
    return None if values is None else values[rows]
