"""Detecting that a batch's inputs are unlike the calibration rows', one column at a time.

Each column gets a two-sample Kolmogorov-Smirnov test, at a few cuts. Each cut is a mean of
several calibration rows, so that no row's value is stored.
For samples of n and m rows, P(D > d) is at most about 2 exp(-2 d² nm / (n + m)), also with ties.
The level is Bonferroni-corrected for the number of columns.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LEVEL = 0.005
CUTS = 41  # at most
BLOCK = 5  # the fewest rows behind a cut
LEAST_DISTANCE = 0.1  # a huge batch would otherwise be flagged for a negligible difference


@dataclass(frozen=True)
class Marginals:
    """How many of some `rows` lie below, and at or below, each of each column's cuts.

    The `cuts` have shape (p, k), and the `counts` (p, 2 k). A gap is above all values.
    """

    cuts: Tensor
    counts: Tensor
    rows: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """Take raw rows, shape (n, p)."""
        blocks = _sorted(x).tensor_split(max(1, min(len(x) // BLOCK, CUTS + 2)), 1)
        # The outer blocks have no cut, since their mean would reveal an outlier.
        cuts = torch.stack([*map(blended, blocks)], 1)[:, 1:-1].contiguous()
        return cls(cuts, torch.tensor(0), torch.tensor(0)).plus(x)

    def emptied(self) -> Self:
        return type(self)(self.cuts, 0 * self.counts, 0 * self.rows)

    def plus(self, x: Tensor) -> Self:
        columns = _sorted(x)
        counts = [torch.searchsorted(columns, self.cuts, right=right) for right in (False, True)]
        return type(self)(self.cuts, self.counts + torch.cat(counts, 1), self.rows + len(x))

    def moved(self, batch: Self) -> list[int]:
        """Return the columns in which a batch, counted at the same cuts, differs: most first."""
        n, m = int(self.rows), int(batch.rows)
        if not m or not self.cuts.numel():
            return []
        distances = (self.counts / n - batch.counts / m).abs().amax(1)
        chance = math.sqrt(math.log(2 * len(distances) / LEVEL) * (1 / n + 1 / m) / 2)
        order = distances.argsort(descending=True, stable=True)
        return order[distances[order] > max(chance, LEAST_DISTANCE)].tolist()


def blended(values: Tensor) -> Tensor:
    """Return a mean over the last axis, with uneven weights.

    With even weights, the mean of evenly spaced values could equal one of them, and reveal it.
    """
    weights = torch.arange(2, values.shape[-1] + 2, device=values.device).double().sqrt()
    return (values.double() @ (weights / weights.sum())).to(values.dtype)


def _sorted(x: Tensor) -> Tensor:
    """Sort each column, in single precision so that saving a file again changes no count."""
    return x.T.float().nan_to_num(math.inf).contiguous().sort(1).values
