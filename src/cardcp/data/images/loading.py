"""Batches of pixels, made by worker processes where a GPU would otherwise wait for them."""

import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cardcp.data.batches import Batch, Batches
from cardcp.data.images.collections import Images
from cardcp.data.images.view import RANDOM_NUMBERS, SMALL, View, flipped, shifted
from cardcp.folds import Folds
from cardcp.randomness import RowRandom, derive_seed
from cardcp.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Loading:
    """How many processes decode images, and whether their results go on to a GPU."""

    workers: int = 0
    pinned: bool = False

    def map(self, work: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """Like the built-in, but ahead of time. Workers that are spawned must unpickle `work`."""
        workers = min(self.workers, len(items) - 1)
        if workers < 1:
            return map(work, items)
        return iter(
            DataLoader(
                items,  # type: ignore[arg-type]
                batch_size=None,
                collate_fn=work,
                num_workers=workers,
                worker_init_fn=_leave_ctrl_c_to_the_command,
                pin_memory=self.pinned,
                generator=torch.Generator(),  # or it would draw from the global one
            )
        )


class ImageBatches(Batches):
    """Augmentation depends on the seed, the epoch and the row, not on ranks or workers."""

    most_validated = 2048  # their pixels stay in memory

    def __init__(
        self,
        x: Images,
        y: Tensor,
        folds: Folds,
        batch_size: int,
        seed: int,
        ranks: Ranks,
        *,
        view: View,
        augment: Sequence[str],
        loading: Loading,
    ) -> None:
        super().__init__(x, y, folds, batch_size, seed, ranks)
        self.view, self.augment, self.loading = view, augment, loading

    def __iter__(self) -> Iterator[Batch]:
        steps, seed = self.steps(), derive_seed(self.seed, self.epoch)
        work = partial(_augmented, self.x, self.view, tuple(self.augment), seed)
        batches = self.loading.map(work, [rows[0].numpy() for rows, _ in steps])
        for pixels, step in zip(batches, steps, strict=True):
            yield self._with_pixels(pixels, *step)

    def batch(self, rows: Tensor, weight: float = 1.0) -> Batch:
        return self._with_pixels(self.x[rows[0]].pixels(self.view), rows, weight)

    def _with_pixels(self, pixels: Tensor, rows: Tensor, weight: float) -> Batch:
        return Batch(pixels[None], self.y[rows], self.folds.held_out.gather(1, rows), weight)


def _augmented(x: Images, view: View, augment: Sequence[str], seed: int, numbers: Any) -> Tensor:
    """Row numbers come as an array, since every tensor sent to a worker holds a file open."""
    rows, moved, small = torch.tensor(numbers), "move" in augment, view.size <= SMALL
    u = RowRandom(rows + seed, "augment").uniform(RANDOM_NUMBERS)
    pixels = x[rows].pixels(view, u if moved and not small else None)
    pixels = shifted(pixels, u) if moved and small else pixels
    return flipped(pixels, u) if "flip" in augment else pixels


def _leave_ctrl_c_to_the_command(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
