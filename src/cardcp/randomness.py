"""Random numbers that depend on the seed and on a row's values, and on nothing else.

A row gets the same draws, interval and set whatever batch it comes in. Each row's values are
hashed to a key, and its stream is SplitMix64 started from that key, computed for all rows at once.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import count

import torch
from torch import Tensor

from cardcp.tracing import chunks, together

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


@lru_cache(256, typed=True)
def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that is unrelated to the seed of any other `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def row_keys(x: Tensor, seed: int) -> Tensor:
    """Hash each row of `x`, shape (n, p), to a key, shape (n,).

    Values are rounded to single precision first, so the dtype they came in does not matter.
    """
    sums = [  # adding zero turns -0.0 into 0.0, and NaN has many forms
        _weighted_sum(
            (rows.float() + 0.0).nan_to_num_(math.inf).contiguous().view(torch.int32).long()
        )
        for rows in chunks(x, 2**16 // max(1, x.shape[1]))
    ]
    return _mix(together(sums) + derive_seed(seed))


def whole_keys(x: Tensor) -> Tensor:
    """Hash each row of an int64 tensor, shape (n, p), to a key. It overwrites `x`."""
    return _mix(_weighted_sum(x))


def key_columns(keys: Tensor) -> Tensor:
    """Return 48 bits of each key as two columns of single precision, which `row_keys` can hash."""
    return (torch.stack([keys, keys >> 24], 1) & (2**24 - 1)).float()


class Repeats:
    """Counts the keys that it has met, so that equal rows can be given independent draws."""

    def __init__(self) -> None:
        self._counts: dict[int, Iterator[int]] = defaultdict(count)

    def told_apart(self, keys: Tensor) -> Tensor:
        """Keep each key the first time, and replace it by an unrelated one each further time."""
        earlier = keys.new_tensor([next(self._counts[key]) for key in keys.tolist()])
        return keys ^ _mix(earlier * _GOLDEN)


class RowRandom:
    """One stream of random numbers per row. Streams for different purposes are independent."""

    def __init__(self, keys: Tensor, purpose: str) -> None:
        self._state = _mix(keys ^ derive_seed(purpose))[:, None]

    def uniform(self, *shape: int) -> Tensor:
        """Return the next numbers strictly between 0 and 1, shape (n, *shape), in float64."""
        size = math.prod(shape)
        states = self._state + torch.arange(1, size + 1, device=self._state.device) * _GOLDEN
        self._state = states[:, -1:]
        return ((_shift(_mix(states), 12).double() + 0.5) / 2**52).reshape(states.shape[0], *shape)

    def normal(self, *shape: int) -> Tensor:
        """Return the next standard normal numbers, shape (n, *shape), in float64."""
        return (2 * self.uniform(*shape) - 1).erfinv() * math.sqrt(2)


def _weighted_sum(x: Tensor) -> Tensor:
    return x.mul_(_column_weights(x.shape[1], x.device)).sum(1)


@cache
def _column_weights(columns: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, columns + 1, device=device) * _GOLDEN) | 1


def _shift(z: Tensor, bits: int) -> Tensor:
    """Shift right as if `z` were unsigned."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _shift(z, 30)) * _MULTIPLIERS[0]
    z = (z ^ _shift(z, 27)) * _MULTIPLIERS[1]
    return z ^ _shift(z, 31)
