"""Which training rows each member of an ensemble holds out, and averages over those members."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from cardcp.batch import Batch
from cardcp.randomness import derive_seed


@dataclass(frozen=True)
class Folds:
    """For each of K members, the rows that it never trains on: a mask of shape (K, n).

    The constructors take each row's group, numbered from 0, and never split a group.

    Attributes:
        weights: The rows' weights, if any. Training and held-out rows are resampled by them, so
            that no loss needs to apply them.
    """

    held_out: Tensor
    weights: Tensor | None = None

    @classmethod
    def cross(cls, groups: Tensor, members: int, times: int, seed: int) -> Self:
        """Hold each row out from `times` members. Each combination of members is used equally."""
        n, teams = int(groups.max()) + 1, torch.tensor(list(combinations(range(members), times)))
        generator = torch.Generator().manual_seed(derive_seed(seed, "folds"))
        teams = teams[torch.randperm(len(teams), generator=generator)]
        holders = teams[torch.randperm(n, generator=generator) % len(teams)][groups]
        return cls(torch.zeros(members, len(groups), dtype=torch.bool).scatter(0, holders.T, True))

    @classmethod
    def single(cls, groups: Tensor, share: float, seed: int) -> Self:
        """Hold a share of the groups out from a lone member."""
        n = int(groups.max()) + 1
        generator = torch.Generator().manual_seed(derive_seed(seed, "folds"))
        places = torch.randperm(n, generator=generator)[None, groups]
        return cls(places < min(math.ceil(n * share), n - 2))

    def __getitem__(self, rows: Tensor | slice) -> "Folds":
        """Drop the weights: these rows were already resampled by weight."""
        return Folds(self.held_out[:, rows])

    def of(self, rows: Batch) -> "Folds":
        """Return the folds of these rows, by their ids, and with their weights."""
        return Folds(self.held_out[:, rows.id], rows.weight)

    def unseen(self, most: int) -> Tensor:
        """Return the indices of up to `most` rows that some member holds out."""
        return resampled(self.held_out.any(0).nonzero()[:, 0], self.weights)[:most]

    def average(self, outputs: Tensor) -> Tensor:
        """Average outputs, shape (K, n, any), over the members that held each row out.

        A row that every member trained on takes the average of them all.
        """
        weights = (self.held_out | ~self.held_out.any(0))[..., None].to(outputs)
        return (weights * outputs).sum(0) / weights.sum(0)


def resampled(
    rows: Tensor, weights: Tensor | None, generator: torch.Generator | None = None
) -> Tensor:
    """Resample row indices in proportion to their `weights`. With None, return them unchanged.

    The resampling is systematic, so a row's count is within 1 of its mean. The order is random.
    """
    if weights is None or not len(rows):
        return rows
    n, generator = len(rows), generator or torch.Generator().manual_seed(0)
    rows = rows[torch.randperm(n, generator=generator)]
    ends = weights[rows].double().cumsum(0)
    points = torch.randperm(n, generator=generator) + torch.rand(1, generator=generator).double()
    return rows[torch.searchsorted(ends, points / n * ends[-1])]


def ensemble_gain(errors: Tensor, folds: Folds) -> Tensor:
    """Return the ratio of the whole ensemble's error on new rows to that of two members' mean.

    The squared error of the mean of k members is B + V / k, where V is their own noise. Rows that
    two members held out show k = 1 and k = 2, which gives k = K without setting any row aside.
    Absolute errors stand in for root mean squares, which one outlier would decide.

    Args:
        errors: Every member's error on every row, shape (K, n, d).
        folds: If they do not hold each row out twice, the gain is taken as 1.

    Returns:
        Shape (d,).
    """
    if (folds.held_out.sum(0) != 2).any():
        return errors.new_ones(errors.shape[-1])
    single = folds.average(errors.abs()).mean(0).square()
    pair = folds.average(errors).abs().mean(0).square()
    whole = pair - (single - pair) * (1 - 2 / len(errors))
    return (whole / pair.clamp(min=1e-30)).clamp(0.25, 1).sqrt()
