"""The values that train, in blocks that folds can hold out, and the batches drawn from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from cardcp.batch import Batch
from cardcp.data.loaders import Epochs
from cardcp.data.rows import Rows
from cardcp.data.series.windows import Windows, scaled
from cardcp.folds import Folds
from cardcp.networks.series import Shape
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks

BATCHES = 50  # in an epoch
FEWEST_BLOCKS, USUAL_BLOCKS = 4, 12
MOST_WINDOWS, MOST_NUMBERS = 40_000, 2**22  # windows, and their values, that train the diffusion
SHORTENED_SHARE = 0.15  # of windows lose their older past, to look like a new series
HALF_SIMULATED = 50  # with this many real horizons to train on, half of a batch is simulated
MOST_SIMULATED = 0.7  # the largest share of a batch that is simulated
SIZE_POWER = 0.25  # a real window's weight is in proportion to this power of its scale


@dataclass(frozen=True)
class Blocks:
    """Spans of time, counted back from the end of training. A fold holds out whole blocks.

    Series at one time share their shocks, so holding out whole series would understate the errors.
    That is done only if they are too short for blocks of two horizons.

    Attributes:
        windows: Any windows of the panel, which supply the panel and the layout.
        until: Each series' first step that does not train. It may lie beyond the series' end.
        size: The steps in a block, or 0 if each series is one block.
    """

    windows: Windows
    until: Tensor
    size: int

    @classmethod
    def of(cls, windows: Windows, until: Tensor) -> Self:
        spans, horizon = until.minimum(windows.panel.lengths), windows.layout.horizon
        span = int(spans[spans > 1].median())
        if span >= FEWEST_BLOCKS * 2 * horizon:
            return cls(windows, until, max(2 * horizon, span // USUAL_BLOCKS))
        has_many = (spans > 1).sum() >= 2 * FEWEST_BLOCKS
        return cls(windows, until, 0 if has_many else max(1, span // FEWEST_BLOCKS))

    @cached_property
    def origin_counts(self) -> Tensor:
        """The number of training origins in each series."""
        return (self.until.minimum(self.windows.panel.lengths) - 1).clamp(min=0)

    def windows_at(self, numbers: Tensor) -> Windows:
        """Return the windows with these numbers, counting all series' origins end to end."""
        ends = self.origin_counts.cumsum(0)
        series = torch.searchsorted(ends, numbers, right=True)
        return self.windows.at(series, numbers - (ends - self.origin_counts)[series] + 1)

    def of_steps(self, windows: Windows) -> Tensor:
        """Return the block of each value of the horizons, (…, H d), or -1 if it does not train."""
        layout = windows.layout
        back = (self.until[windows.series] - 1 - windows.origins)[..., None]
        back = back - torch.arange(layout.horizon).repeat_interleave(len(layout.targets))
        blocks = back // self.size if self.size else windows.series[..., None].expand_as(back)
        return blocks.where(back >= 0, -1)

    def rows(self) -> Rows:
        """Return a random sample of the training windows. y is NaN outside the origin's block."""
        layout, total = self.windows.layout, int(self.origin_counts.sum())
        most = min(MOST_WINDOWS, MOST_NUMBERS // layout.outputs)
        order = torch.randperm(total, generator=torch.Generator().manual_seed(0))
        windows = self.windows_at(order[: 2 * most]).usable()
        if len(self.until) < 2 * FEWEST_BLOCKS:  # with few series, drop origins with a short past
            shortest = min(layout.context, int(self.origin_counts.max())) // 4
            windows = windows[windows.origins >= shortest]
        blocks = self.of_steps(windows)
        y = windows.targets().where(own := blocks == blocks[:, :1], math.nan)
        room = own.sum(1)
        is_full = room >= (room.max() if self.size >= 2 * layout.horizon else room.median())
        return Rows(windows, y).take((is_full & ~y.isnan().all(1)).nonzero()[:most, 0])

    def held_out(self, rows: Rows, folds: Folds) -> Tensor:
        """Return which blocks each member holds out, given the folds of `rows`: (K, blocks + 1).

        The last column is for the block -1, which no member trains on.
        """
        count = int(self.until.max()) // self.size + 1 if self.size else len(self.until)
        held_out = torch.zeros(len(folds.held_out), count + 1, dtype=torch.bool)
        held_out[:, self.of_steps(rows.x)[:, 0]], held_out[:, -1] = folds.held_out, True
        return held_out


@dataclass
class WindowEpochs(Epochs):
    """Batches of windows at random origins, with the leading axes (K, B).

    A member's y is NaN in the blocks that it holds out. Ranks share each batch.
    """

    blocks: Blocks
    held_out: Tensor
    batch_size: int
    seed: int
    ranks: Ranks

    def __len__(self) -> int:
        return BATCHES

    def __iter__(self) -> Iterator[Batch]:
        seed = derive_seed(self.seed, "windows", self.epoch, self.ranks.rank)
        generator = torch.Generator().manual_seed(seed)
        return (self._batch(generator) for _ in range(BATCHES))

    def _batch(self, generator: torch.Generator) -> Batch:
        blocks, layout = self.blocks, self.blocks.windows.layout
        shape = len(self.held_out), math.ceil(self.batch_size / self.ranks.size)
        total, context = int(blocks.origin_counts.sum()), layout.context
        windows = blocks.windows_at(torch.randint(total, shape, generator=generator))
        (cut, y), steps = (windows.cut(), windows.targets()), blocks.of_steps(windows)
        hidden = self.held_out.gather(1, steps.flatten(1) % self.held_out.shape[1])
        y.masked_fill_(hidden.view_as(y), math.nan)
        horizons = total * len(layout.targets) / layout.horizon
        if simulated := int(shape[1] * min(MOST_SIMULATED, 1 / (1 + horizons / HALF_SIMULATED))):
            values = _simulated(cut.known[:, :simulated].flatten(0, 1), layout.shape, generator)
            past, later = values.unflatten(0, (-1, simulated)).tensor_split([context], 2)
            cut.past[:, :simulated] = past + 0 * cut.past[:, :simulated]  # keeps the real gaps
            y[:, :simulated] = later.flatten(2)
        lost = torch.rand(*shape, 1, 1, generator=generator) / SHORTENED_SHARE * context
        is_lost = (torch.arange(1, context + 1)[:, None] <= lost) & (lost < context)
        cut.past.masked_fill_(is_lost, math.nan)
        y = scaled(y, scales := cut.scales(layout), torch.rand(y.shape, generator=generator))
        y.masked_fill_(scales.tiled(cut.past.isnan().all(-2), y), math.nan)
        weights = torch.ones(shape)
        sizes = SIZE_POWER * scales.scale[:, simulated:].log().mean(-1)
        weights[:, simulated:] = sizes.softmax(-1) * (shape[1] - simulated)
        return Batch(cut.inputs(scales), y, weight=weights)


def _simulated(known: Tensor, shape: Shape, generator: torch.Generator) -> Tensor:
    """Return simulated windows, shape (n, L + H, d), given their known inputs, (n, L + H, k).

    A network that sees only a short series learns its accidents, such as the drift of a random
    walk. Simulated windows teach it when a trend, a season or a shock lasts in series in general.

    Each target is a sum of white noise, a random walk, short memory, a trend, a season and an
    effect of the known inputs. Each part has a random size, and is often absent.
    """
    (n, steps, k), d, season = known.shape, shape.targets, shape.season
    normal, uniform = (partial(draw, generator=generator) for draw in (torch.randn, torch.rand))

    def size(chance: float, low: float, high: float) -> Tensor:
        return (uniform(n, d, 1) < chance) * low * (high / low) ** uniform(n, d, 1)

    waves = torch.fft.rfft(normal(n, d, 2 * steps))
    memory, turns = 1 - 0.03 ** uniform(n, d, 1), torch.linspace(0, torch.pi, steps + 1)
    waves = waves * (1 - memory**2).sqrt() / (1 - memory * (-1j * turns).exp())  # of an AR(1)
    harmonics = torch.fft.rfft(normal(n, d, season)) / torch.arange(1, season // 2 + 2) ** 1.5
    cycle = torch.fft.irfft(harmonics, season) * season**0.5
    time = torch.arange(steps)
    values = (
        (size(0.6, 0.1, 2) + 0.01) * normal(n, d, steps)
        + size(0.5, 0.1, 2) * normal(n, d, steps).cumsum(-1)
        + size(0.5, 0.3, 3) * torch.fft.irfft(waves)[..., :steps]
        + size(0.4, 0.02, 1) * normal(n, d, 1) * time
        + size(0.6, 0.5, 10) * cycle[..., time % season]
        + size(0.3, 0.3, 3) * (normal(n, d, k) * (uniform(n, d, k) < 0.5)) @ known.mT
    )
    return values.mT.double()
