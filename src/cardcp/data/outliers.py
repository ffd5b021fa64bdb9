"""Targets that no model should learn from: a typing error or a sentinel, far beyond all others."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cardcp.errors import CardcpError

RAREST = 200  # at most one row in this many is an outlier, on each side, or else one row
TAIL = 20  # the next values, which show how heavy the tail is
LEAST_RATIO = 5.0  # of an outlier's distance from the median to the next value's
SPACINGS = 7.0  # a Pareto tail leaves a gap of this many Hill estimates once in e⁷ samples
SMALLEST = 1e-150  # squares of smaller targets would vanish


def outliers(y: Tensor) -> Tensor:
    """Return which rows of `y`, shape (n, d), lie beyond a gap that its tail cannot explain."""
    offsets = (y - y.median(0).values).T
    return torch.stack([_beyond_gap(side) for side in (*offsets, *-offsets)]).any(0)


def check_scale(y: Tensor, names: Sequence[str]) -> None:
    for name, largest in zip(names, y.abs().amax(0).tolist(), strict=True):
        if 0 < largest < SMALLEST:
            raise CardcpError(f"The target {name} is nowhere above {SMALLEST:g}. Rescale it.")


def _beyond_gap(distances: Tensor) -> Tensor:
    logs = distances[distances > 0].log().sort(descending=True).values
    for k in range(min(max(1, len(distances) // RAREST), len(logs) - TAIL), 0, -1):
        hill = (logs[k : k + TAIL] - logs[k + TAIL - 1]).mean().item()
        if logs[k - 1] - logs[k] > max(math.log(LEAST_RATIO), SPACINGS * hill):
            return distances.clamp(min=0).log() >= logs[k - 1]
    return torch.zeros_like(distances, dtype=torch.bool)
