"""Detecting that a table overlaps the training data, without revealing any single training row.

Each training row or group sets one bit of a small Bloom filter, which unseen rows often hit too.
So only the count of hits over a whole table is evidence.

In a discrete table, fresh rows also equal training rows by chance. The repeats within each side
bound how many. Let f_r distinct rows occur r times in training, and g_s occur s times among the new
rows. If the two are independent samples, of any two distributions, then by Cauchy-Schwarz at most

    √(c_r f_{r+1} · c_s g_{s+1}),    c_r = (r + 1) / r · Poisson(r - 1; r - 1)

are expected to be in both of those sets. So rows that were all written twice explain no match,
since none occurs three times.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtrc
from torch import Tensor

from cardcp.data.context import as_segments
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError, warn
from cardcp.randomness import RowRandom, derive_seed

ROW_BITS, GROUP_BITS = 8, 256  # of a filter, for each entry
FLIPPED = 0.05  # the share of the rows' bits that are wrong on purpose
ROW_LEVEL, GROUP_LEVEL = 1e-4, 0.01  # each test's rate of false alarms
MOST_COUNTS = 8  # values of r that are kept
COMMON = 0.5  # a row that is this likely to come again is no evidence, and is not kept


def _nothing() -> Tensor:
    return torch.zeros(0, dtype=torch.uint8)


@dataclass(frozen=True)
class TrainedOn:
    """What a model keeps of its training rows.

    Attributes:
        rows: The filter of the distinct rows, each hashed with its count r.
        counts: Each such r beside f_{r+1}, shape (k, 2).
        chance: The share of the distinct rows whose values would meet again by chance.
        digests: Two hashes of all the rows. The first depends on their order, and the second not.
        groups: The filter of the groups' names, if the rows came in groups.
    """

    rows: Tensor = field(default_factory=_nothing)
    counts: Tensor = field(default_factory=_nothing)
    chance: Tensor = field(default_factory=_nothing)
    digests: Tensor = field(default_factory=_nothing)
    groups: Tensor = field(default_factory=_nothing)

    @classmethod
    def of(cls, rows: Rows, groups: Any = None) -> Self:
        """Build the filters from the training rows, and the label of each one's group."""
        self = cls.of_keys(rows.keys(), recurrence(rows))
        if groups is None:
            return self
        bits = _filter(_group_keys(groups).unique(), GROUP_BITS)
        return replace(self, groups=torch.from_numpy(np.packbits(bits)))

    @classmethod
    def of_keys(cls, keys: Tensor, chances: NDArray[np.float64]) -> Self:
        """Build the rows' filter from each training row's hash and its `recurrence`."""
        if not len(keys):
            return cls()
        distinct, first, repeats = np.unique(keys, return_index=True, return_counts=True)
        chances, sizes = chances[first], np.bincount(repeats, minlength=repeats.max() + 2)
        counts, found = np.unique(repeats[chances < COMMON], return_counts=True)
        counts = counts[(-found).argsort(stable=True)[:MOST_COUNTS]]
        kept = (chances < COMMON) & np.isin(repeats, counts)
        bits = _filter(torch.from_numpy(distinct[kept] + repeats[kept]), ROW_BITS)
        # Only someone who has all the rows can work out which bits were flipped.
        random = np.random.default_rng(derive_seed(int(keys.sum()), "flips"))
        return cls(
            torch.from_numpy(np.packbits(bits ^ (random.random(len(bits)) < FLIPPED))),
            torch.from_numpy(np.stack([counts, sizes[counts + 1]], 1)),
            torch.tensor((chances * kept).mean()),
            _digests(keys),
        )

    def differs_from(self, rows: Rows) -> bool:
        """Whether the model trained on any rows but exactly these, in this order."""
        return bool(len(self.digests) and self.digests[0] != _digests(rows.keys())[0])

    def known_rows(self, rows: Rows) -> int:
        """Estimate how many of some rows were trained on. It is 0 if chance explains them."""
        if not len(self.digests) or not len(rows.y):
            return 0
        if self.digests[1] == _digests(keys := rows.keys())[1]:
            return len(keys)
        keys, repeats = keys.unique(return_counts=True)
        sizes, bits = repeats.bincount(minlength=int(repeats.max()) + 2), np.unpackbits(self.rows)
        stray, known, least = bits.mean(), 0.0, 1.0  # `stray` is how often an unseen row hits
        tests = [
            (r, more, s) for r, more in self.counts.tolist() for s in repeats.unique().tolist()
        ]
        for r, more, s in tests:
            hits, n = _hits(bits, keys[repeats == s] + r).sum(), int(sizes[s])
            bound = math.sqrt(_recurring(r, more) * _recurring(s, int(sizes[s + 1])))
            share = min(1.0, max(bound / n, float(self.chance)))
            p = _at_least(hits, n, stray + (1 - FLIPPED - stray) * share)
            known += s * (hits - stray * n) / (1 - FLIPPED - stray) if p < 0.01 else 0
            least = min(least, p)
        return min(round(known), len(rows.y)) if least * len(tests) < ROW_LEVEL else 0

    def known_groups(self, labels: Any) -> Tensor:
        """Return which rows are of groups that were trained on, or none if chance explains them."""
        keys, places = _group_keys(labels).unique(return_inverse=True)
        if not len(self.groups):
            return torch.zeros(len(places), dtype=torch.bool)
        hits = _hits(bits := np.unpackbits(self.groups), keys)
        is_clear = _at_least(hits.sum(), len(keys), bits.mean()) < GROUP_LEVEL
        return torch.from_numpy(hits & is_clear)[places]

    def for_calibration(self, rows: Rows, groups: Any = None) -> Tensor:
        """Return the indices of the rows outside training groups. Raise if rows were trained on."""
        kept = torch.arange(n := len(rows.y))
        if groups is not None and (known := self.known_groups(groups)).any():
            said = "are of groups that the model trained on, and it is meant for new groups"
            if known.all():
                raise CardcpError(f"All the calibration rows {said}. Give rows of other groups.")
            warn(f"{int(known.sum()):,} of the {n:,} calibration rows {said}. They are left out.")
            rows = rows.take(kept := kept[~known])
        if count := self.known_rows(rows):
            share = "all" if count == len(kept) else f"about {count:,}"
            raise CardcpError(
                f"The model trained on {share} of these {len(kept):,} calibration rows, so new "
                "rows would be covered too seldom. Calibrate on rows that were not in its training "
                "data."
            )
        return kept


def recurrence(rows: Rows) -> NDArray[np.float64]:
    """Return how often each row is expected among the distinct rows, were the columns independent.

    It is 0 for an image, and for a row with a value that no other distinct row has.
    """
    if not isinstance(rows.x, Tensor) or not len(rows.y):
        return np.zeros(len(rows.y))
    _, first, places = np.unique(rows.keys(), return_index=True, return_inverse=True)
    expected = np.full(len(first), float(len(first)))
    for column in (*rows.y.reshape(len(rows.y), -1).T, *rows.x.T):
        _, values, counts = np.unique(column.numpy()[first], False, True, True)
        expected *= np.where(counts > 1, counts, 0)[values] / len(first)
        if expected.max() < 1e-4:
            break
    return expected[places]


def _recurring(r: int, more: int) -> float:
    """Return c_r f_{r+1}, given an observed f_{r+1}, which may be low by chance."""
    poisson = math.exp((r - 1) * (math.log(max(r - 1, 1)) - 1) - math.lgamma(r))
    return (r + 1) / r * poisson * (math.sqrt(more) + 1) ** 2


def _at_least(hits: int, n: int, chance: float) -> float:
    return float(bdtrc(hits - 1, n, chance)) if hits else 1.0


def _filter(keys: Tensor, bits_each: int) -> NDArray[np.bool_]:
    bits = np.zeros(bits_each * max(len(keys), 8), bool)
    bits[_places(keys, len(bits))] = True
    return bits


def _hits(bits: NDArray[Any], keys: Tensor) -> NDArray[np.bool_]:
    return bits[_places(keys, len(bits))].astype(bool)


def _places(keys: Tensor, size: int) -> NDArray[np.int64]:
    return (RowRandom(keys, "filter").uniform(1)[:, 0] * size).long().numpy()


def _digests(keys: Tensor) -> Tensor:
    sums = (keys.cumsum(0).sum(), keys.sum())
    return torch.tensor([derive_seed(int(each), len(keys)) % 2**32 for each in sums])


def _group_keys(labels: Iterable[Any]) -> Tensor:
    """Hash each group's name without its case and leading zeros, which spreadsheets change."""
    labels = list(labels)
    names, places = np.unique(as_segments(labels, len(labels)).names, return_inverse=True)
    keys = [derive_seed(name.strip().casefold().lstrip("0")) for name in names.tolist()]
    return torch.tensor(keys, dtype=torch.long)[places]
