"""What calibration gives for each row: a set of classes, or a region of numbers."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Region(Protocol):
    """The values of y that are kept, for each of n rows."""

    @property
    def size(self) -> Tensor:
        """The count, length or volume, shape (n,)."""

    def covers(self, y: Tensor) -> Tensor:
        """Return whether each row's region holds its y, shape (n,)."""


@dataclass(frozen=True)
class LabelSets:
    """Which classes are in each row's set: a mask of shape (n, C)."""

    members: Tensor

    @property
    def size(self) -> Tensor:
        return self.members.sum(1).double()

    def covers(self, y: Tensor) -> Tensor:
        return self.members.gather(1, y[:, None])[:, 0]


@dataclass(frozen=True)
class Boxes:
    """A closed interval for each target, with ends of shape (n, d). The box covers jointly."""

    lower: Tensor
    upper: Tensor

    @property
    def size(self) -> Tensor:
        return (self.upper - self.lower).prod(1)

    def covers(self, y: Tensor) -> Tensor:
        return ((self.lower <= y) & (y <= self.upper)).all(1)
