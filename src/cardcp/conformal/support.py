"""Removing impossible values from a region: those beyond a bound, or between whole numbers.

A bound that the user declared always cuts. One inferred from the training rows cuts only finite
regions, and only if every calibration row obeys it. That equals scoring any other y as infinite,
which changes no threshold, so the guarantee holds even if the bound is wrong.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.level_sets import LevelSets
from cardcp.conformal.regions import Balls, Boxes, Intervals, Region
from cardcp.distributions.units import Units


def is_possible(y: Tensor, units: Units) -> bool:
    """Whether every y, shape (n, d), keeps to the bounds, and is whole if it should be."""
    bounded = ((units.low <= y) & (y <= units.high)).all()
    return bool(bounded and (not units.whole or (y == y.round()).all()))


def restricted(region: Region, units: Units, inferred: bool) -> Region:
    """Return the possible part of a region. If there is none, a box keeps the nearest value.

    A region of the user's own class is left as it is.

    Args:
        inferred: Whether bounds and whole numbers inferred from training may cut too.
    """
    is_ours = isinstance(region, Boxes | Intervals | Balls | LevelSets)
    if not is_ours or not (inferred or units.declared.any()):
        return region
    trusted = _is_finite(region)[:, None] & inferred
    low, high = (
        bound.where(trusted | declared, side * math.inf)
        for bound, declared, side in zip(units.bounds, units.declared, (-1, 1), strict=True)
    )
    if isinstance(region, Boxes):
        lower, upper = (end.clamp(low, high) for end in (region.lower, region.upper))
        return rounded_inwards(lower, upper) if units.whole and inferred else Boxes(lower, upper)
    if isinstance(region, Intervals) and units.whole and inferred:
        edges = region.edges.ceil().clamp(low.ceil(), high.floor() + 1)
        empty = (edges.diff() * region.kept).nansum(1, keepdim=True) == 0
        first = region.kept.long().argmax(1, keepdim=True)
        nearest = region.edges.gather(1, first).round().clamp(low, high)
        alone = nearest + (torch.arange(edges.shape[1]) > first)
        return WholeIntervals(alone.where(empty, edges) + 0.0, region.kept)
    if isinstance(region, Intervals):  # a cell lacks its upper edge
        edges = region.edges.clamp(low, high.nextafter(high.new_tensor(math.inf)))
        return _CutIntervals(edges, region.kept, within=Boxes(low, high))
    cls = _CutBalls if isinstance(region, Balls) else _CutLevelSets
    own: Any = region
    return cls(*(getattr(own, each.name) for each in fields(own)), within=Boxes(low, high))


def rounded_inwards(lower: Tensor, upper: Tensor) -> Boxes:
    """Shrink intervals to the whole numbers in them. One that has none keeps the nearest."""
    nearest, empty = ((lower + upper) / 2).round(), lower.ceil() > upper.floor()
    ends = nearest.where(empty, lower.ceil()), nearest.where(empty, upper.floor())
    return Boxes(*(end + 0.0 for end in ends))  # the sum turns -0 into 0


def _is_finite(region: Any) -> Tensor:
    if isinstance(region, LevelSets | Balls):  # whose hulls are costly
        return (region.level if isinstance(region, LevelSets) else region.radius).isfinite()
    hull = region.hull
    return (hull.upper - hull.lower).isfinite().all(1)


@dataclass(frozen=True, kw_only=True)
class _Cut:
    """A mixin that intersects a region with a box. The size of a joint region ignores the cut."""

    within: Boxes

    @property
    def hull(self) -> Boxes:
        own, box = super().hull, self.within  # type: ignore[misc]
        return Boxes(*(end.clamp(box.lower, box.upper) for end in (own.lower, own.upper)))

    def covers(self, y: Tensor) -> Tensor:
        return super().covers(y) & self.within.covers(y)  # type: ignore[misc]


@dataclass(frozen=True)
class _CutBalls(_Cut, Balls): ...


@dataclass(frozen=True)
class _CutLevelSets(_Cut, LevelSets): ...


@dataclass(frozen=True)
class _CutIntervals(_Cut, Intervals):
    def pieces(self, row: int) -> Tensor:
        return super().pieces(row).minimum(self.within.upper[row])


@dataclass(frozen=True)
class WholeIntervals(Intervals):
    """Runs of whole numbers. A cell from edge a to edge b holds a, …, b - 1."""

    @property
    def size(self) -> Tensor:
        """The count of the numbers less one, which for a single run is upper - lower."""
        return super().size - 1

    @property
    def hull(self) -> Boxes:
        box = Intervals(self.edges, self.kept & (self.edges.diff() > 0)).hull
        return Boxes(box.lower, box.upper - 1)

    def pieces(self, row: int) -> Tensor:
        return super().pieces(row) - torch.tensor([0, 1])
