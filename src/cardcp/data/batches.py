"""Batches for each member of an ensemble, cut straight from tensors."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cardcp.errors import CardcpError
from cardcp.folds import Folds, resampled
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks


class Batch(NamedTuple):
    """Encoded rows for each of K members. Every tensor has the leading axes (K, B).

    In training each member has rows of its own. In validation all have the same rows.

    Attributes:
        weight: Makes up for this rank having more or fewer of a batch's rows than the others.
    """

    x: Tensor
    y: Tensor
    held_out: Tensor
    weight: float = 1.0


class Batches(IterableDataset[Batch]):
    """An epoch of training batches, which depends on the seed and the epoch's number alone.

    Batches are as even as can be, so none is left with a single row for batch norm to choke on.
    Ranks share each batch, so every row counts once in an epoch, however many they are.
    """

    most_validated = 4096

    def __init__(
        self, x: Any, y: Tensor, folds: Folds, batch_size: int, seed: int, ranks: Ranks
    ) -> None:
        """`x` is a tensor, or whatever else gives one when it is indexed by row numbers."""
        self.x, self.y, self.folds, self.seed, self.ranks = x, y, folds, seed, ranks
        self.pools = [(~held_out).nonzero()[:, 0] for held_out in folds.held_out]
        self.size = min(len(pool) for pool in self.pools)
        self.count = min(math.ceil(self.size / batch_size), self.size // (2 * ranks.size))
        if not self.count:
            raise CardcpError(
                f"{self.size} training rows are too few for {ranks.size} processes, which need "
                "two each. Lower trainer.devices."
            )
        self.epoch, self.validates = 0, bool(folds.held_out.any())

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        for step in self.steps():  # only now, since the epoch may be set after iter()
            yield self.batch(*step)

    def steps(self) -> list[tuple[Tensor, float]]:
        """Return this rank's rows, shape (K, B), and their weight, for each step of the epoch."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.epoch))
        order = [pool[torch.randperm(len(pool), generator=generator)] for pool in self.pools]
        order = [resampled(pool, self.folds.weights, generator) for pool in order]
        whole = torch.stack([pool[: self.size] for pool in order]).tensor_split(self.count, 1)
        own = [rows[:, self.ranks.rank :: self.ranks.size] for rows in whole]
        return [
            (a, self.ranks.size * a.numel() / b.numel()) for a, b in zip(own, whole, strict=True)
        ]

    def batch(self, rows: Tensor, weight: float = 1.0) -> Batch:
        return Batch(self.x[rows], self.y[rows], self.folds.held_out.gather(1, rows), weight)

    def train_dataloader(self) -> DataLoader[Batch]:
        return _loader(self)

    def val_dataloader(self) -> DataLoader[Batch]:
        return _loader(self.validation())

    def validation(self) -> list[Batch]:
        """Return one batch of rows that some member holds out, or none if no member does."""
        rows = self.folds.unseen(self.most_validated)
        return [self.batch(rows.expand(len(self.pools), -1))] if self.validates else []


def _loader(batches: Any) -> DataLoader[Batch]:
    """With a generator of its own, it draws nothing from the global one."""
    return DataLoader(batches, None, collate_fn=lambda batch: batch, generator=torch.Generator())
