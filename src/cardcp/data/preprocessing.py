"""From raw rows to a network's inputs. Fitted on training rows, and saved with the model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cardcp.prediction import Task


@dataclass(frozen=True)
class Column:
    """A number to standardise, or a category to encode one-hot without its first level."""

    name: str
    mean: float = 0.0
    scale: float = 1.0
    levels: list[float] | None = None

    @classmethod
    def fit(cls, name: str, values: Tensor, categorical: bool = False) -> Self:
        if categorical:
            return cls(name, levels=values.unique().tolist())
        constant = bool((values == values[0]).all())
        return cls(name, values.mean().item(), 1.0 if constant else values.std(correction=0).item())

    def encode(self, values: Tensor) -> Tensor:
        """Turn shape (n,) into shape (n, width). An unseen level reads as the first."""
        if self.levels is None:
            return ((values - self.mean) / self.scale)[:, None]
        return (values[:, None] == values.new_tensor(self.levels[1:])).to(values.dtype)

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels) - 1


@dataclass(frozen=True)
class Preprocessing:
    """The model's input columns, its targets, and the names of its classes if it has any."""

    features: list[Column]
    targets: list[Column]
    classes: list[str | int | float] | None = None

    @classmethod
    def fit(
        cls,
        x: Tensor,
        y: Tensor,
        features: Sequence[str],
        targets: Sequence[str],
        categorical: Collection[str],
        classes: list[str | int | float] | None,
    ) -> Self:
        """Fit to raw rows. `y` has shape (n, d), or holds class numbers, shape (n,)."""
        return cls(
            [Column.fit(name, x[:, j], name in categorical) for j, name in enumerate(features)],
            [Column(t) if classes else Column.fit(t, y[:, j]) for j, t in enumerate(targets)],
            classes,
        )

    @property
    def task(self) -> Task:
        return "classification" if self.classes else "regression"

    @property
    def inputs(self) -> int:
        """The width of a network's input."""
        return sum(column.width for column in self.features)

    @property
    def outputs(self) -> int:
        """The number of classes or of targets."""
        return len(self.classes or self.targets)

    @property
    def target_scale(self) -> Tensor:
        """One standardised unit in each target's own units, shape (d,)."""
        return torch.tensor([column.scale for column in self.targets], dtype=torch.float64)

    def encode_x(self, x: Tensor) -> Tensor:
        return _encode(self.features, x)

    def encode_y(self, y: Tensor) -> Tensor:
        return y if self.classes else _encode(self.targets, y)

    def decode_y(self, y: Tensor) -> Tensor:
        """Return standardised targets, shape (n, d), in their own units."""
        mean = torch.tensor([column.mean for column in self.targets], dtype=torch.float64)
        return mean + self.target_scale * y.cpu()


def _encode(columns: Sequence[Column], values: Tensor) -> Tensor:
    parts = [column.encode(values[:, j].double()).float() for j, column in enumerate(columns)]
    return torch.cat(parts, 1)
