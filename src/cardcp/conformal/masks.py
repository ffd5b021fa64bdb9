"""Masked classes: those that a row cannot have, marked by -1e9, -∞ or a probability of zero.

A mask says only that its class comes last. Its size is arbitrary, yet it would dominate the
temperature's likelihood and the hash of the row. So every mask is replaced by one value, the floor.
"""

import math

import torch
from torch import Tensor

from cardcp.tracing import may_have

USUAL_FLOOR = -30.0
MARGIN = 3  # a logit below MARGIN × the floor is a mask
SMALLEST_PROBABILITY = 1e-30
_LOG_ZERO = math.log(SMALLEST_PROBABILITY)


def mask_floor(logits: Tensor) -> float:
    """Return the floor for logits of shape (n, C): -30, or their lowest unmasked value if lower.

    The floor follows the logits downwards until a wide gap. Those below the gap are masks.
    """
    floor = min(USUAL_FLOOR, 2 * logits.amax(1).median().item())
    low = logits[logits < floor]
    low = low[~_is_zero(low)]
    while len(near := low[(low < floor) & (low >= MARGIN * floor)]):
        floor = near.min().item()
    return floor


def fill_masked(logits: Tensor, floor: float) -> Tensor:
    """Put masked classes at the floor, or lower if need be to rank last. Rows are independent."""
    if not may_have(logits <= max(MARGIN * floor, _LOG_ZERO + 1)):
        return logits
    masked = (logits < MARGIN * floor) | _is_zero(logits)
    masked &= logits.amax(1, keepdim=True) > floor
    lowest = logits.masked_fill(masked, math.inf).amin(1, keepdim=True)
    return torch.where(masked, (lowest - 1).clamp(max=floor), logits)


def _is_zero(logits: Tensor) -> Tensor:
    return (logits - _LOG_ZERO).abs() < 1e-5
