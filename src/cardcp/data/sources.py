"""Reading a user's loader as it is, a batch at a time, with an id for each row.

A row's id decides its part and its folds, so it must be the same in every epoch, whatever the
shuffling and the augmentation. A map-style dataset's is its index. For a stream, see `survey`.
"""

import copy
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from cardcp.batch import Batch, x_keys, y_keys
from cardcp.data.items import checked
from cardcp.data.loaders import Epochs
from cardcp.errors import CardcpError
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks

SAMPLERS_OF_ALL_ROWS = (SequentialSampler, RandomSampler, DistributedSampler)
COPIED = (  # from a user's DataLoader to ours
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)
UNVISITED = -(2**63)

Wanted = Callable[[Tensor], Tensor]
"""Takes ids, and returns a mask of the rows to read."""


@dataclass
class Source(ABC):
    """One of a user's loaders. `survey` finds out the last three attributes.

    Attributes:
        new_loader: Returns the loader.
        hooks: Takes a batch through its datamodule's hooks.
        seed: For the global generators, in every pass outside training. Each loader has its own,
            or loaders that generate random rows would all generate the same ones.
        sharded: Whether the loader gives each rank rows of its own.
        can_take: Whether its batches can be indexed by row.
        batches: Its number of batches. For an endless stream, the number that were surveyed.
    """

    new_loader: Callable[[], Iterable[Any]]
    hooks: Callable[[Any], Any] | None
    ranks: Ranks
    seed: int
    sharded: bool = False
    can_take: bool = True
    batches: int | None = None

    @abstractmethod
    def everything(self) -> Iterator[Batch]:
        """Yield all the rows that this rank can see, in the same order every time if possible."""

    @abstractmethod
    def rank_batches(self, wanted: Wanted) -> Iterator[Batch]:
        """Yield this rank's share of one pass. Together the ranks have each row once."""

    @abstractmethod
    def epochs(self, wanted: Wanted, batch_size: int | None, seed: int) -> "SourceEpochs":
        """Return the training loader. `batch_size` is None if the user's loader decides it."""

    def _common_steps(self, steps: int) -> int:
        """Return the fewest steps of any rank. A rank that took more would wait for ever."""
        if not (least := min(self.ranks.each(lambda: steps))):
            raise CardcpError(
                f"The training batches are too few for {self.ranks.size} process(es). Add rows, "
                "or lower the batch size or trainer.devices."
            )
        return least


class Indexed(Source):
    """A `DataLoader` of a map-style dataset. Rows are chosen by index, before any is loaded.

    A `DistributedSampler` is not used, since it repeats rows to even out the ranks.

    Attributes:
        visited: The indices of the last pass over `everything`, in order.
        ids: The id at each index, if the items bring ids or groups of their own.
    """

    visited: Tensor
    ids: Tensor | None = None

    @cached_property
    def given(self) -> Any:
        return self.new_loader()

    def everything(self) -> Iterator[Batch]:
        steps = self._in_order(None)
        self.visited = torch.tensor([*chain(*steps)], dtype=torch.long)
        return self._read(steps)

    def remember(self, ids: Tensor) -> None:
        """Store the ids of the `visited` items. No other item is read after this."""
        self.ids = torch.full((len(self.given.dataset),), UNVISITED)
        self.ids[self.visited] = ids

    def rank_batches(self, wanted: Wanted) -> Iterator[Batch]:
        with seeded(self.seed):
            yield from self._read(self._mine(self._in_order(wanted)))

    def epochs(self, wanted: Wanted, batch_size: int | None, seed: int) -> "SourceEpochs":
        steps: list[list[int]] = []
        loader = self._loader(steps)  # one for all epochs, so that persistent workers persist

        def shuffled(epoch: int) -> list[list[int]]:
            with seeded(derive_seed(seed, "order", epoch)):
                return self._mine(self._shuffled(wanted, batch_size, epoch))

        def read(epoch: int) -> Iterator[Batch]:
            steps[:] = shuffled(epoch)
            return self._read(steps, loader)

        return SourceEpochs(read, self._common_steps(len(shuffled(0))), seed, self.ranks)

    def ids_of(self, indices: Tensor) -> Tensor:
        """If each rank has its own dataset, rows at one index share an id. That is harmless."""
        return indices if self.ids is None else self.ids[indices]

    @property
    def _has_default_batches(self) -> bool:
        return type(self.given.batch_sampler) is BatchSampler

    def _in_order(self, wanted: Wanted | None) -> list[list[int]]:
        if not self._has_default_batches:
            return self._kept(self.given.batch_sampler, wanted)
        sampler = self.given.batch_sampler.sampler
        indices: Iterable[int] = range(len(self.given.dataset))
        if _samples_as(sampler, WeightedRandomSampler):
            indices = sampler.weights.nonzero()[:, 0].tolist()
        elif not _samples_as(sampler, *SAMPLERS_OF_ALL_ROWS):
            indices = sorted({*sampler})
        rows, size = [*chain(*self._kept([indices], wanted))], self.given.batch_sampler.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _shuffled(self, wanted: Wanted, batch_size: int | None, epoch: int) -> list[list[int]]:
        batches = self.given.batch_sampler
        sampler: Any = getattr(batches, "sampler", None)
        for each in (batches, sampler):
            getattr(each, "set_epoch", lambda _: None)(epoch)
        if not self._has_default_batches:
            return [step for step in self._kept(batches, wanted) if len(step) > 1]
        if _samples_as(sampler, DistributedSampler):
            sampler = (RandomSampler if sampler.shuffle else SequentialSampler)(self.given.dataset)
        rows = np.array([*chain(*self._kept([sampler], wanted))], np.int64)
        size, ranks = batch_size or batches.batch_size, 1 if self.sharded else self.ranks.size
        steps = min(math.ceil(len(rows) / (size * ranks)), len(rows) // (2 * ranks)) * ranks
        if batches.drop_last and len(rows) >= size * ranks:
            steps = len(rows) // (size * ranks) * ranks
            rows = rows[: steps * size]
        return [step.tolist() for step in np.array_split(rows, steps)] if steps else []

    def _kept(self, steps: Iterable[Any], wanted: Wanted | None) -> list[list[int]]:
        every = (torch.tensor([*map(int, step)], dtype=torch.long) for step in steps)
        if wanted:
            every = (s[wanted(ids := self.ids_of(s)) & (ids != UNVISITED)] for s in every)
        return [step.tolist() for step in every if len(step)]

    def _mine(self, steps: list[list[int]]) -> list[list[int]]:
        return steps if self.sharded else list(self.ranks.mine(steps))

    def _loader(self, steps: list[list[int]]) -> DataLoader[Any]:
        keys = {name: getattr(self.given, name) for name in COPIED}
        return DataLoader(self.given.dataset, batch_sampler=steps, **keys)

    def _read(self, steps: list[list[int]], loader: Any = None) -> Iterator[Batch]:
        loader = self._loader(steps) if loader is None else loader
        for batch, step in zip(checked(loader, self.hooks), steps, strict=True):
            if len(batch.y) != len(step):
                raise CardcpError(
                    f"{len(step)} items became a batch whose y has {len(batch.y)} rows. Give y "
                    "one row for each item, on its first axis."
                )
            own = batch.id if batch.group is None else batch.group
            yield batch._replace(id=self.ids_of(torch.tensor(step)) if own is None else own)


class Stream(Source):
    """Any other iterable of batches.

    Attributes:
        known_by: What identifies a row that has no id: its `place` in the stream, or a hash of its
            `content` or `target`. With `nothing`, all three change, and the content is used.
        steps: The steps in an epoch, if the stream never ends.
    """

    known_by = "content"
    steps: int | None = None

    def everything(self) -> Iterator[Batch]:
        place, loader = 0, self.new_loader()
        if getattr(loader, "persistent_workers", False):  # they would serve one pass at a time
            loader = copy.copy(loader)
            vars(loader).update(persistent_workers=False, _iterator=None)
        for batch in checked(loader, self.hooks):
            n, own = len(batch.y), batch.id if batch.group is None else batch.group
            if own is None and self.known_by == "place":
                own = torch.arange(place, place + n)
            elif own is None and self.known_by == "target":
                own = y_keys(batch.y, 0)
            place += n
            yield batch._replace(id=x_keys(batch.x, n) + y_keys(batch.y) if own is None else own)

    def rank_batches(self, wanted: Wanted) -> Iterator[Batch]:
        """Rank 0 reads all of a stream that is not sharded, since its order may differ by rank."""
        if self.sharded or not self.ranks.rank:
            yield from self.first(self.batches if self.steps else None, wanted)

    def first(self, batches: int | None, wanted: Wanted) -> Iterator[Batch]:
        """Yield the wanted rows of the first `batches` batches, or of all for None."""
        with seeded(self.seed):
            yield from self._kept(islice(self.everything(), batches), wanted, 1)

    def epochs(self, wanted: Wanted, batch_size: int | None, seed: int) -> "SourceEpochs":
        def read(epoch: int) -> Iterator[Batch]:
            batches = self._kept(self.everything(), wanted, 2)
            return batches if self.sharded else self.ranks.mine(batches)

        assert self.batches is not None
        steps = self.steps or self.batches // (1 if self.sharded else self.ranks.size)
        endless = self.steps is not None
        return SourceEpochs(read, self._common_steps(steps), seed, self.ranks, endless)

    def _kept(self, batches: Iterator[Batch], wanted: Wanted, least: int) -> Iterator[Batch]:
        """Drop unwanted rows. If a batch cannot be indexed, training masks them by id instead."""
        for batch in batches:
            kept = wanted(batch.id)
            if kept.sum() >= min(least, len(kept)):
                yield batch.take(kept) if self.can_take and not kept.all() else batch


class SourceEpochs(Epochs):
    """Epochs of a fixed number of steps. An endless stream goes on from one epoch to the next."""

    def __init__(
        self,
        read: Callable[[int], Iterator[Batch]],
        steps: int,
        seed: int,
        ranks: Ranks,
        endless: bool = False,
    ) -> None:
        self.read, self.steps, self.endless = read, steps, endless
        self.seed = derive_seed(seed, "augment", ranks.rank)
        self.convert: Callable[[Batch], Batch] = Batch.of
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        _seed(derive_seed(self.seed, self.epoch))
        if self._batches is None or not self.endless:
            self._batches = self._again_and_again()
        yield from map(self.convert, islice(self._batches, self.steps))

    def _again_and_again(self) -> Iterator[Batch]:
        while True:
            batches = self.read(self.epoch)
            if (first := next(batches, None)) is None:
                raise CardcpError(
                    "The training data gave no rows when it was read again. Let its __iter__ "
                    "start anew on every call."
                )
            yield from chain([first], batches)


def source_of(
    new_loader: Callable[[], Any], hooks: Callable[[Any], Any] | None, ranks: Ranks, part: str
) -> Source:
    loader = new_loader()
    indexed = (
        type(loader).__iter__ is DataLoader.__iter__
        and not has_iterable_dataset(loader)
        and loader.batch_sampler is not None
        and sized_len(loader) is not None
    )
    return (Indexed if indexed else Stream)(new_loader, hooks, ranks, derive_seed("rows", part))


def _samples_as(sampler: Any, *kinds: Any) -> bool:
    return any(type(sampler).__iter__ is kind.__iter__ for kind in kinds)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make a user's shuffling and augmentation repeatable, then restore the generators."""
    with isolate_rng(include_cuda=False):
        _seed(seed)
        yield


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
