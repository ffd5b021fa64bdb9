"""One pass over a user's loader, which keeps each row's hash and target, and only a sample of x."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from cardcp.batch import flattened, has_rows, moved, parts_of, x_keys, y_keys
from cardcp.data.cache import Columns
from cardcp.data.items import MOST_ROWS, endless
from cardcp.data.sources import Indexed, Source, Stream, seeded
from cardcp.errors import CardcpError
from cardcp.progress import Advance
from cardcp.randomness import RowRandom

SAMPLE, FEWEST_SAMPLED = 2**21, 64  # the sample of x has this many cells, or at least so many rows
FEWEST_DISTINCT = 100  # a repeatable stream with fewer distinct rows is split by place, not content
EPOCHS = 25  # into which an endless stream's steps are cut, to validate and to save


@dataclass
class Survey:
    """What is known of the n rows of a loader.

    Attributes:
        keys: A hash of each x.
        y: The targets, as they were given.
        ids: Each row's id, or its group if it has one.
        first: The first batch's x, which has `batch_size` rows.
        shapes: The shapes of a row's tensors, or None if they differ between batches.
        sample: The flattened x of some rows, if they have fixed shapes.
        sampled: The indices of those rows.
        ended: False if the stream was not read to its end.
    """

    keys: Tensor
    y: Tensor
    ids: Tensor
    weights: Tensor | None
    first: Any
    shapes: list[tuple[int, ...]] | None
    sample: Tensor
    sampled: Tensor
    batches: int
    can_take: bool
    ended: bool
    batch_size: int
    grouped: bool

    @property
    def targets(self) -> Tensor:
        """A hash of each y."""
        return y_keys(self.y, 0)

    @property
    def hashes(self) -> Tensor:
        """A hash of each x with its y."""
        return self.keys + y_keys(self.y)


def survey(source: Source, name: str, max_steps: int | None, advance: Advance) -> Survey:
    """Read a loader on every rank, tell the source what was found, and return all ranks' rows."""
    ranks = source.ranks
    own = ranks.each(lambda: _read(source, name, max_steps, advance, source.seed))
    mine = own[ranks.rank]
    source.batches, source.can_take = mine.batches, all(each.can_take for each in own)
    if isinstance(source, Indexed):
        visits = ranks.all_gather(source.visited)
        source.sharded = any(
            not torch.equal(visited, visits[0]) or not torch.equal(each.y, own[0].y)
            for visited, each in zip(visits, own, strict=True)
        )
        if not torch.equal(mine.ids, source.visited):
            source.remember(mine.ids)
    elif isinstance(source, Stream):
        hashes = [each.hashes.sort().values for each in own]
        source.sharded = any(not torch.equal(each, hashes[0]) for each in hashes)
        if max_steps and not all(each.ended for each in own):
            source.steps = math.ceil(max_steps / EPOCHS)
        brings_no_ids = torch.equal(own[0].ids, own[0].hashes)
        if name == "train" and brings_no_ids:
            source.known_by = ranks.each(lambda: _known_by(source, mine, max_steps, advance))[0]
            for each in own:
                ids = {"place": torch.arange(len(each.y)), "target": each.targets}
                each.ids = ids.get(source.known_by, each.ids)
    return _joined(own) if source.sharded else own[0]


def _known_by(source: Stream, first: Survey, max_steps: int | None, advance: Advance) -> str:
    """Choose `Stream.known_by`: what identifies a row in every epoch. It may take a second pass."""
    n, ties = len(first.y), first.targets.unique(return_counts=True)[1]
    if len(ties) > n / 2 and ties.max() <= max(2, n // 100):
        return "target"
    second = _read(source, "train", max_steps, advance, source.seed + 1)
    in_order, dropped = torch.equal(first.y, second.y), min(first.batch_size, n // 4)
    if (~torch.isin(first.hashes, second.hashes)).sum() <= dropped:  # nothing augments it
        few = len(first.hashes.unique()) < FEWEST_DISTINCT
        return "place" if few and torch.equal(first.hashes, second.hashes) else "content"
    if in_order:
        return "place"
    # Two passes with the same targets, apart from a dropped last batch, have the same rows.
    places = torch.cat([first.targets, second.targets]).unique(return_inverse=True)[1]
    signs = torch.cat([torch.ones(n), -torch.ones(len(second.y))])
    changed = places.bincount(signs).abs().sum() / 2
    same_rows = first.ended and changed <= dropped * (n % first.batch_size == 0)
    return "nothing" if same_rows else "content"


def _read(source: Source, name: str, max_steps: int | None, advance: Advance, seed: int) -> Survey:
    columns, sample = Columns(), _Sample()
    first, shapes, sizes, can_take, ended = None, None, list[int](), True, True
    may_be_endless = isinstance(source, Stream) and sized_len(source.new_loader()) is None
    with seeded(seed):
        batches = source.everything()
        for batch in batches:
            n, y = len(batch.y), batch.y
            can_take = can_take and has_rows(batch.x, n)
            own = [tuple(part.shape[1:]) for part in parts_of(batch.x)] if can_take else None
            if not sizes:
                first, shapes, y_shape = moved(batch.x, torch.device("cpu")), own, y.shape[1:]
            if y.shape[1:] != y_shape:
                raise CardcpError(
                    f"A row's y has shape {tuple(y_shape)} in one batch, and {tuple(y.shape[1:])} "
                    "in another. Give every y the same shape."
                )
            if (shapes := shapes if own == shapes else None) is not None:
                sample.add(flattened(batch.x).cpu())
            keys = x_keys(batch.x, n)
            columns.append({"keys": keys, "y": y, "ids": batch.id, "weights": batch.weight})
            sizes.append(n)
            advance(n)
            if may_be_endless and (columns.rows >= MOST_ROWS or len(sizes) == max_steps):
                ended = not list(islice(batches, 1))
                break
    if not sizes:
        raise CardcpError(
            f"The {name} data gave no rows. Give it some, and let it start anew when it is read."
        )
    if not ended and not max_steps:
        remedy = "Set +trainer.max_steps" if name == "train" else "Let it end"
        raise endless(f"The {name}", remedy)
    whole: dict[str, Any] = {"weights": None} | columns.whole()
    return Survey(
        **whole,
        first=first,
        shapes=shapes,
        sample=sample.x[: sample.seen].clone(),
        sampled=sample.numbers[: sample.seen].clone(),
        batches=len(sizes),
        can_take=can_take,
        ended=ended,
        batch_size=sizes[0],
        grouped=batch.group is not None,
    )


class _Sample:
    """A uniform sample of rows whose number is not known ahead: Vitter's reservoir."""

    def __init__(self) -> None:
        self.x, self.numbers, self.seen = torch.empty(0), torch.empty(0, dtype=torch.long), 0

    def add(self, x: Tensor) -> None:
        if not self.seen:
            size = max(FEWEST_SAMPLED, SAMPLE // max(1, x.shape[1]))
            self.x, self.numbers = x.new_empty(size, x.shape[1]), self.numbers.new_empty(size)
        numbers, size = torch.arange(self.seen, self.seen + len(x)), len(self.x)
        drawn = (RowRandom(numbers, "sample").uniform(1)[:, 0] * (numbers + 1)).long()
        places = numbers.where(numbers < size, drawn).numpy()
        kept = np.unique(places, return_index=True)[1]
        kept = kept[places[kept] < size]
        self.x[places[kept]], self.numbers[places[kept]] = x[kept].to(self.x), numbers[kept]
        self.seen += len(x)


def _joined(shards: list[Survey]) -> Survey:
    whole, start = shards[0], len(shards[0].y)
    for shard in shards[1:]:
        shard.sampled, start = shard.sampled + start, start + len(shard.y)
        whole.shapes = whole.shapes if shard.shapes == whole.shapes else None
        whole.ended &= shard.ended
    names = ["keys", "y", "ids", "weights", *(("sample", "sampled") if whole.shapes else ())]
    for name in names:
        if getattr(whole, name) is not None:
            setattr(whole, name, torch.cat([getattr(shard, name) for shard in shards]))
    return whole
