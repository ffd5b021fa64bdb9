"""Which training rows each member of an ensemble sees, in batches cut straight from tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cardcp.randomness import derive_seed


@dataclass(frozen=True)
class Folds:
    """For each of K members, the rows that it never trains on: a mask of shape (K, n)."""

    held_out: Tensor

    @classmethod
    def cross(cls, n: int, members: int, times: int, seed: int) -> Self:
        """Hold each row out from `times` of the members, using every such group equally often."""
        groups = torch.tensor(list(combinations(range(members), times)))
        generator = torch.Generator().manual_seed(derive_seed(seed, "folds"))
        groups = groups[torch.randperm(len(groups), generator=generator)]
        holders = groups[torch.randperm(n, generator=generator) % len(groups)]
        return cls(torch.zeros(members, n, dtype=torch.bool).scatter(0, holders.T, True))

    @classmethod
    def single(cls, n: int, share: float, seed: int) -> Self:
        """Hold a share of the rows out from a lone member."""
        generator = torch.Generator().manual_seed(derive_seed(seed, "folds"))
        return cls(torch.randperm(n, generator=generator)[None] < min(math.ceil(n * share), n - 2))

    def average(self, outputs: Tensor) -> Tensor:
        """Average outputs, shape (K, n, any), over the members that held each row out.

        A row that every member trained on takes the average of them all.
        """
        weights = (self.held_out | ~self.held_out.any(0))[..., None].to(outputs)
        return (weights * outputs).sum(0) / weights.sum(0)


class Batch(NamedTuple):
    """Encoded rows for each of K members. Every field has the leading axes (K, B).

    In training each member has rows of its own. In validation all have the same rows.
    """

    x: Tensor
    y: Tensor
    rows: Tensor
    held_out: Tensor


class Batches:
    """An epoch of training batches, which depends on the seed and the epoch's number alone.

    Batches are as even as can be, so none is left with a single row for batch norm to choke on.
    """

    def __init__(self, x: Tensor, y: Tensor, folds: Folds, batch_size: int, seed: int) -> None:
        self.x, self.y, self.folds, self.seed = x, y, folds, seed
        self.pools = [(~held_out).nonzero()[:, 0] for held_out in folds.held_out]
        self.size = min(len(pool) for pool in self.pools)
        self.count = max(1, min(math.ceil(self.size / batch_size), self.size // 2))
        self.epoch = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.epoch))
        order = [pool[torch.randperm(len(pool), generator=generator)] for pool in self.pools]
        for rows in torch.stack([pool[: self.size] for pool in order]).tensor_split(self.count, 1):
            yield self._batch(rows)

    @property
    def sampler(self) -> Self:
        """Lightning announces each epoch to a loader's sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def validation(self, most: int = 4096) -> list[Batch]:
        """Return one batch of rows that some member holds out, or none if no member does."""
        rows = self.folds.held_out.any(0).nonzero()[:most, 0]
        return [self._batch(rows.expand(len(self.pools), -1))] if len(rows) else []

    def _batch(self, rows: Tensor) -> Batch:
        return Batch(self.x[rows], self.y[rows], rows, self.folds.held_out.gather(1, rows))
