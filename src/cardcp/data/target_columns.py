"""What training shows of a continuous target: its scale, its bounds and its atoms.

For privacy, every saved value is an aggregate, is rounded, or is shared by several rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.conformal.limits import check_size
from cardcp.data.columns import FEWEST_ROWS, Number
from cardcp.distributions.units import Units
from cardcp.errors import CardcpError

SMALLEST = 1e-150  # squares of smaller targets would vanish
TAIL_REACH = 100  # how far a heavy-tailed target may go beyond its training values, in their ranges
COMMON, SPIKE, MOST_ATOMS = 0.1, 3, 4  # see `_atoms`
BULK = 4.0  # sds, within which a target with a few far values is hardly compressed
FEW_REACH = 4  # a side with few values reaches at most this many times as far as its third furthest
NEAR = 2.0  # a bound that no rows lie on is soft if it is within this many sds of one


@dataclass(frozen=True)
class TargetColumn(Number):
    """A target column. `soft` and `declared` are pairs, for the lower bound and the upper.

    Attributes:
        atoms: Values that have a probability of their own.
        soft: Whether a bound is approached, and never reached.
        declared: Whether the user gave the bound.
    """

    atoms: list[float] = field(default_factory=list)
    soft: list[bool] = field(default_factory=lambda: [False, False])
    declared: list[bool] = field(default_factory=lambda: [False, False])

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.low, self.high
        return -math.inf if low is None else low, math.inf if high is None else high


def fit_targets(
    y: Tensor, names: Sequence[str], robust: bool, declared: Sequence[Any] = (None, None)
) -> tuple[list[TargetColumn], list[list[float]]]:
    """Return the targets, and the usual range of each, from training values of shape (n, d)."""
    check_size("The target", y)
    targets, extremes = [], []
    for name, values in zip(names, y.T, strict=True):
        if 0 < values.abs().max() < SMALLEST:
            raise CardcpError(f"The target {name} is nowhere above {SMALLEST:g}. Rescale it.")
        target = _scaled(name, values, robust)
        target = _declared(_with_bounds(target, values) if robust else target, values, declared)
        targets.append(_with_shape(target, values) if robust else target)
        extremes.append([_extreme(targets[-1], values, side) for side in (-1, 1)])
    return targets, extremes


def units_of(targets: list[TargetColumn], extremes: list[list[float]] | None, whole: bool) -> Units:
    most, rows = max(len(t.atoms) for t in targets), []
    for t, ends in zip(targets, extremes or [[-math.inf, math.inf]] * len(targets), strict=True):
        rows.append([t.centre, t.knee, t.mean, t.scale, *t.bounds, *ends, *t.soft, *t.declared])
        rows[-1] += t.atoms + [math.inf] * (most - len(t.atoms))
    plain, soft, declared, atoms = torch.tensor(rows, dtype=torch.float64).T.split([8, 2, 2, most])
    return replace(
        Units(*plain), whole=whole, atoms=atoms, soft=soft.bool(), declared=declared.bool()
    )


def _scaled(name: str, values: Tensor, robust: bool) -> TargetColumn:
    """Fit the scale. If only the last hundredth of a tail is heavy, compress only that."""
    target = TargetColumn.fit(name, values, robust)
    if not target.knee:
        return target
    ordered, tail = values.sort().values, max(1, len(values) // 100)
    bulk = values.clamp(ordered[tail], ordered[-1 - tail])
    if (inner := TargetColumn.fit(name, bulk, robust)).knee or not bulk.std():
        return target
    knee = BULK * inner.scale
    scale, mean = torch.std_mean(((bulk - target.centre) / knee).asinh(), correction=0)
    return replace(target, knee=knee, mean=mean.item(), scale=scale.item())


def _with_bounds(target: TargetColumn, values: Tensor) -> TargetColumn:
    """Infer bounds: an end that many rows lie on, else 0, or 1 or 100 for shares and percentages.

    A compressed tail is bounded too, far out: undoing the compression would otherwise turn a
    rare wide draw into 1e20.
    """
    low, high = values.min().item(), values.max().item()
    crowded = [(values == end).sum() >= max(10, len(values) / 50) for end in (low, high)]
    whole = next((w for w in (1.0, 100.0) if low >= 0 and 0.98 * w <= high <= w), None)
    reach = _rounded_up(TAIL_REACH * (high - low))
    least, most = (target.centre - reach, target.centre + reach) if target.knee else (None, None)
    return replace(
        target,
        low=low if crowded[0] else 0.0 if low >= 0 else least,
        high=high if crowded[1] else 0.0 if high <= 0 else whole or most,
    )


def _declared(target: TargetColumn, values: Tensor, bounds: Sequence[Any]) -> TargetColumn:
    given = [own if v is None else float(v) for v, own in zip(bounds, target.bounds, strict=True)]
    if broken := int((values != values.clamp(*given)).sum()):
        raise CardcpError(
            f"data.bounds is {list(bounds)}, but {broken:,} training value(s) of {target.name} "
            "lie beyond that. Correct them, or widen the bounds."
        )
    low, high = (bound if math.isfinite(bound) else None for bound in given)
    return replace(target, low=low, high=high, declared=[v is not None for v in bounds])


def _with_shape(target: TargetColumn, values: Tensor) -> TargetColumn:
    """Add the atoms and the soft bounds. For whole numbers, one row on a bound makes it hard."""
    whole, sd, soft = bool((values == values.round()).all()), values.std().item(), []
    for bound in target.bounds:
        distances = (values - bound).abs()
        reached = (distances == 0).sum() >= (1 if whole else FEWEST_ROWS)
        soft.append(bool(not reached and distances.min() < NEAR * sd))
    return replace(target, atoms=_atoms(values, target.bounds, whole), soft=soft)


def _atoms(values: Tensor, bounds: tuple[float, float], whole: bool) -> list[float]:
    """Return the values that get a probability of their own: the `MOST_ATOMS` commonest of these.

    A value with `SPIKE` times the rows of its neighbours counts if it is a bound or has 2% of the
    rows. Any with a share `COMMON` counts too, unless the target is whole, and so can be rounded.
    """
    found, counts = values.unique(return_counts=True)
    beside = pad(counts, (1, 1), value=1)
    spike = counts >= SPIKE * beside[:-2].maximum(beside[2:])
    many = counts >= max(2 * FEWEST_ROWS, len(values) / 50)
    on_bound = (counts >= FEWEST_ROWS) & ((found == bounds[0]) | (found == bounds[1]))
    common = many & (counts >= COMMON * len(values)) & (not whole)
    counts = counts * (spike & (many | on_bound) | common) * (len(found) > 1)
    most = counts.argsort(descending=True, stable=True)[:MOST_ATOMS]
    return sorted(found[most[counts[most] > 0]].tolist())


def _extreme(target: TargetColumn, values: Tensor, side: int) -> float:
    """Return the lower (`side` -1) or upper (1) end of the target's usual range.

    It is the furthest value, rounded outwards, unless a Pareto tail predicts a nearer end. That
    tail is fitted without the last few values, which may be outliers.
    """
    bound, offsets = target.bounds[side > 0], side * (values - target.centre)
    if (values == bound).any():
        return bound
    distances = offsets[offsets > 0].sort(descending=True).values.numpy()
    reach, first = _rounded_up(distances.max(initial=0)), max(FEWEST_ROWS, len(values) // 1000)
    if len(ranks := np.arange(first, min(5 * first, len(distances) // 2))) >= FEWEST_ROWS:
        slope, level = np.polyfit(np.log(ranks), np.log(distances[ranks - 1] / reach), 1)
        reach *= math.exp(min(0, level + slope * math.log(0.1)))
    elif len(distances) > 2:  # too few to show a tail
        reach = min(reach, _rounded_up(FEW_REACH * distances[2]))
    return target.centre + side * min(reach, abs(bound - target.centre))


def _rounded_up(size: float) -> float:
    """Round up to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(size)) if size else 1.0
    return float(unit * math.ceil(size / unit))
