"""Loaders of rows that can be indexed: a table, image files, or cached features."""

import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cardcp.batch import Batch
from cardcp.errors import CardcpError
from cardcp.folds import Folds, resampled
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks

VALIDATION_ROWS = 4096  # held-out rows that choose the epoch
ALONE = Ranks()

Read = Callable[[Any, Tensor, int | None], Any]
"""Maps (all x, row indices, a seed for augmentation or None) to the x of those rows."""


def _indexed(x: Any, rows: Tensor, seed: int | None) -> Any:
    return x[rows]


@dataclass(frozen=True)
class Loading:
    """The number of DataLoader workers, and whether batches go into pinned memory."""

    workers: int = 0
    pinned: bool = False


class Epochs(ABC):
    """A training loader whose batches depend on the seed and the epoch alone, so that it resumes.

    A plain `DataLoader` with workers starts its first epoch before Lightning calls `set_epoch`.
    """

    epoch = 0

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...


class RowEpochs(Epochs):
    """Shuffled batches of B rows. K > 1 members each get their own rows, on leading axes (K, B).

    Rows are drawn by their weights. Batches are as even as can be, so that batch norm never gets a
    single row. Each batch is divided among the ranks, so their number does not change an epoch.
    """

    def __init__(
        self,
        rows: Batch,
        folds: Folds,
        batch_size: int,
        seed: int,
        ranks: Ranks,
        loading: Loading,
        read: Read = _indexed,
    ) -> None:
        self.weights, self.seed, self.ranks = rows.weight, seed, ranks
        self.pools = [(~held_out).nonzero()[:, 0] for held_out in folds.held_out]
        self.size = min(len(pool) for pool in self.pools)
        self.count = min(math.ceil(self.size / batch_size), self.size // (2 * ranks.size))
        if not self.count:
            raise CardcpError(
                f"{self.size} training rows are too few for {ranks.size} processes, which need "
                "two each. Lower trainer.devices."
            )
        self._steps: list[Any] = []
        self._loader = _loader(_Reader(Batch(rows.x, rows.y), read), self._steps, loading)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.epoch))
        order = [pool[torch.randperm(len(pool), generator=generator)] for pool in self.pools]
        order = [resampled(pool, self.weights, generator)[: self.size] for pool in order]
        whole = torch.stack(order).squeeze(0).tensor_split(self.count, -1)
        rank, size, seed = self.ranks.rank, self.ranks.size, derive_seed(self.seed, self.epoch)
        self._steps[:] = [(rows[..., rank::size].numpy(), seed) for rows in whole]
        for batch, rows, (own, _) in zip(self._loader, whole, self._steps, strict=True):
            share = size * own.size / rows.numel()  # this rank may have a row more than others
            yield batch if share == 1 else batch._replace(weight=torch.full(own.shape, share))


@dataclass(frozen=True)
class InOrder:
    """One pass over rows. The ranks take the batches in turn."""

    rows: Batch
    batch_size: int
    ranks: Ranks = ALONE
    loading: Loading = Loading()
    read: Read | None = None

    def __iter__(self) -> Iterator[Batch]:
        n = len(self.rows.id)
        starts = self.ranks.mine(range(0, n, self.batch_size))
        if self.read is None:
            return (self.rows.take(slice(start, start + self.batch_size)) for start in starts)
        steps = [(range(start, min(n, start + self.batch_size)), None) for start in starts]
        loading = self.loading if len(steps) > 1 else Loading()
        return iter(_loader(_Reader(self.rows, self.read), steps, loading))


class Kept:
    """Batches that stay in memory. Lightning would take a list for several loaders."""

    def __init__(self, batches: Any) -> None:
        self.batches = list(batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)


def row_dataloaders(
    rows: Batch, folds: Folds, batch_size: int, seed: int, ranks: Ranks, loading: Loading
) -> tuple[Epochs, Kept]:
    """Return the training and validation loaders of a table, or of cached features."""
    train = RowEpochs(rows, folds, batch_size, seed, ranks, Loading(pinned=loading.pinned))
    return train, Kept([held_out(rows, folds)] if folds.held_out.any() else [])


def held_out(rows: Batch, folds: Folds, most: int = VALIDATION_ROWS) -> Batch:
    """Return up to `most` validation rows, drawn by weight from those that any member holds out."""
    numbers = Folds(folds.held_out, rows.weight).unseen(most)
    return Batch(rows.x, rows.y).take(numbers)._replace(id=numbers)


@dataclass(frozen=True)
class _Reader(Dataset[Batch]):
    rows: Batch
    read: Read

    def __getitem__(self, step: Any) -> Batch:
        """Row numbers come as an array: each tensor sent to a worker would hold a file open."""
        numbers, seed = torch.as_tensor(step[0]), step[1]
        rest = self.rows._replace(x=None).take(numbers)
        return rest._replace(x=self.read(self.rows.x, numbers, seed))


def _loader(reader: _Reader, steps: list[Any], loading: Loading) -> DataLoader[Batch]:
    return DataLoader(
        reader,
        batch_size=None,
        sampler=steps,
        collate_fn=Batch.of,
        num_workers=loading.workers,
        persistent_workers=loading.workers > 0,
        worker_init_fn=_leave_ctrl_c_to_the_command,
        pin_memory=loading.pinned,
        generator=torch.Generator(),  # or it would draw from the global one
    )


def _leave_ctrl_c_to_the_command(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
