"""What calibration gives for each of n rows: a prediction set, or a region of y."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from cardcp.randomness import RowRandom

PROBES = 100  # Monte Carlo points per row, for the volume of a union of balls


class Region(Protocol):
    """The values of y that are kept. In regression it also has a `hull`, the box around it."""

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

    @property
    def log_size(self) -> Tensor:
        return (self.upper - self.lower).log().sum(1)

    @property
    def hull(self) -> "Boxes":
        return self

    def outline(self, row: int) -> list[Tensor]:
        """Return the closed curve round one row's box of two targets, shape (5, 2)."""
        corners = torch.cartesian_prod(*torch.stack([self.lower[row], self.upper[row]], 1))
        return [corners[[0, 1, 3, 2, 0]]]

    def covers(self, y: Tensor) -> Tensor:
        return ((self.lower <= y) & (y <= self.upper)).all(1)


@dataclass(frozen=True)
class Intervals:
    """A union of intervals of one target, as the cells of a grid that are `kept`, shape (n, G).

    `edges` has shape (n, G + 1). A cell holds its lower edge, and may have no width.
    """

    edges: Tensor
    kept: Tensor

    @property
    def size(self) -> Tensor:
        return (self.edges.diff() * self.kept).nansum(1)

    @property
    def hull(self) -> Boxes:
        lower = self.edges[:, :-1].where(self.kept, math.inf).amin(1, keepdim=True)
        return Boxes(lower, self.edges[:, 1:].where(self.kept, -math.inf).amax(1, keepdim=True))

    def covers(self, y: Tensor) -> Tensor:
        cell = torch.searchsorted(self.edges, y.contiguous(), right=True)
        return pad(self.kept, (1, 1)).gather(1, cell)[:, 0]

    def pieces(self, row: int) -> Tensor:
        """Return one row's disjoint intervals, shape (m, 2)."""
        wide = self.edges[row].diff() > 0
        edges = torch.cat([self.edges[row, :-1][wide], self.edges[row, -1:]])
        return edges[pad(self.kept[row][wide], (1, 1)).diff()].view(-1, 2)


@dataclass(frozen=True)
class Balls:
    """A joint region for several targets: the points within `radius`, shape (n,), of any of the
    `centres`, shape (n, N, d), when each target is measured in its `units`, shape (d,)."""

    centres: Tensor
    radius: Tensor
    units: Tensor
    keys: Tensor

    @property
    def size(self) -> Tensor:
        """By Monte Carlo: a point drawn evenly from the balls counts 1 / (the balls it is in)."""
        _, count, d = self.centres.shape
        random, radius = RowRandom(self.keys, "volume"), self.radius.nan_to_num(posinf=1.0)
        offsets = normalize(random.normal(PROBES, d), dim=2) * random.uniform(PROBES, 1) ** (1 / d)
        centres = (self.centres - self.centres[:, :1]) / self.units
        probes = centres[:, torch.arange(PROBES) % count] + radius[:, None, None] * offsets
        chunks = zip(probes.split(8), centres.split(8), radius.split(8), strict=True)
        shares = [
            (1 / (torch.cdist(some, among) <= reach[:, None, None]).sum(2).clamp(min=1)).mean(1)
            for some, among, reach in chunks
        ]
        ball = math.pi ** (d / 2) / math.gamma(d / 2 + 1) * self.radius**d * self.units.prod()
        return count * ball * torch.cat(shares)

    @property
    def hull(self) -> Boxes:
        reach = self.radius[:, None] * self.units
        return Boxes(self.centres.amin(1) - reach, self.centres.amax(1) + reach)

    def covers(self, y: Tensor) -> Tensor:
        return nearest_distance(self.centres, y, self.units) <= self.radius


def nearest_distance(centres: Tensor, y: Tensor, units: Tensor) -> Tensor:
    """Return the distance from each y, shape (n, d), to the nearest of its row's centres."""
    return ((centres - y[:, None]) / units).norm(dim=2).amin(1)
