"""Cutting from a region what y cannot be: values beyond a natural bound, or between whole numbers.

No possible y leaves the region, so its coverage is unchanged.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cardcp.conformal.regions import Boxes, Intervals, Region
from cardcp.distributions.units import Units


def is_possible(y: Tensor, units: Units) -> bool:
    """Whether every y, shape (n, d), keeps to the bounds, and is whole if it should be."""
    bounded = ((units.low <= y) & (y <= units.high)).all()
    return bool(bounded and (not units.whole or (y == y.round()).all()))


def restricted(region: Region, units: Units) -> Region:
    """Return the possible part of a region of one target. Failing any, the nearest value."""
    if isinstance(region, Boxes):
        lower, upper = (end.clamp(units.low, units.high) for end in (region.lower, region.upper))
        if not units.whole:
            return Boxes(lower, upper)
        nearest, empty = ((lower + upper) / 2).round(), lower.ceil() > upper.floor()
        ends = nearest.where(empty, lower.ceil()), nearest.where(empty, upper.floor())
        return Boxes(*(end + 0.0 for end in ends))  # never -0
    if isinstance(region, Intervals) and units.whole:
        edges = region.edges.ceil().clamp(units.low, units.high + 1)
        empty = (edges.diff() * region.kept).nansum(1, keepdim=True) == 0
        first = region.kept.long().argmax(1, keepdim=True)
        nearest = region.edges.gather(1, first).round().clamp(units.low, units.high)
        alone = nearest + (torch.arange(edges.shape[1]) > first)
        return WholeIntervals(alone.where(empty, edges) + 0.0, region.kept)
    return region


@dataclass(frozen=True)
class WholeIntervals(Intervals):
    """Runs of whole numbers. A cell from edge a to edge b holds a, …, b - 1."""

    @property
    def size(self) -> Tensor:
        """One less than their count, which for a single run is its length."""
        return super().size - 1

    @property
    def hull(self) -> Boxes:
        kept = self.kept & (self.edges.diff() > 0)
        lower = self.edges[:, :-1].where(kept, math.inf).amin(1, keepdim=True)
        return Boxes(lower, self.edges[:, 1:].where(kept, -math.inf).amax(1, keepdim=True) - 1)

    def pieces(self, row: int) -> Tensor:
        return super().pieces(row) - torch.tensor([0, 1])
