"""How continuous targets are scaled for training, and what bounds they keep to."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.data.columns import Number
from cardcp.distributions.units import Units
from cardcp.errors import CardcpError

SMALLEST = 1e-150  # squares of smaller targets would vanish
TAIL_REACH = 100  # how far a heavy-tailed target may go beyond its training values, in their ranges


def fit_targets(
    y: Tensor, names: Sequence[str], robust: bool
) -> tuple[list[Number], list[list[float]]]:
    """Return each target's scaling and its range, from training values of shape (n, d)."""
    check_size("The target", y)
    for name, largest in zip(names, y.abs().amax(0).tolist(), strict=True):
        if 0 < largest < SMALLEST:
            raise CardcpError(f"The target {name} is nowhere above {SMALLEST:g}. Rescale it.")
    targets = [Number.fit(name, y[:, j], robust) for j, name in enumerate(names)]
    targets = [_with_bounds(t, y[:, j]) if robust else t for j, t in enumerate(targets)]
    return targets, torch.stack(y.aminmax(dim=0), 1).tolist()


def units_of(targets: list[Number], extremes: list[list[float]] | None, whole: bool) -> Units:
    rows = [
        [t.centre, t.knee, t.mean, t.scale, _or(t.low, -math.inf), _or(t.high, math.inf), *ends]
        for t, ends in zip(targets, extremes or [[-math.inf, math.inf]] * len(targets), strict=True)
    ]
    return replace(Units(*torch.tensor(rows, dtype=torch.float64).T), whole=whole)


def _with_bounds(target: Number, values: Tensor) -> Number:
    """Take as bounds 0, the ends of shares, and any end that many rows lie on.

    A compressed tail is bounded too, far out: undoing the compression would otherwise turn a
    rare wide draw into 1e20.
    """
    low, high = values.min().item(), values.max().item()
    crowded = [(values == end).sum() >= max(10, len(values) / 50) for end in (low, high)]
    whole = next((w for w in (1.0, 100.0) if low >= 0 and 0.98 * w <= high <= w), None)
    reach = TAIL_REACH * (high - low)
    least, most = (low - reach, high + reach) if target.knee else (None, None)
    return replace(
        target,
        low=low if crowded[0] else 0.0 if low >= 0 else least,
        high=high if crowded[1] else whole or most,
    )


def _or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
