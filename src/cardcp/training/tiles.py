"""Boosting the tilings that correct f_φ's networks.

Every member fills the same cells from its own training rows. The cells are drawn at random, not
fitted, so a member's errors on its held-out rows are like those on new rows. Only the chance of
dividing each input is learned, from how well the tilings so far did.

Boosting is linear in its targets. So y - g and g are boosted side by side, and β is chosen after.
Shapes: n rows, K members, d targets.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cardcp.folds import Folds
from cardcp.networks.tiles import Tiles, cells, squashed
from cardcp.randomness import derive_seed

FEWEST_ROWS = 5  # of a cell that holds a value
MOST_HALVINGS, COARSER = 12, 4  # a tiling has about twice as many cells as rows, or 2⁴ times fewer
ROUGH = 4  # one tiling in so many has at most eight cells
URNS = (1, 4, 100)  # the initial weights of Pólya's urn, used in turn
RATE, PENALTY = 0.15, 3.0  # the learning rate, and the L2 penalty on a cell
MOST_TILINGS, CHECKED, PATIENCE = 500, 10, 100
MOST_VALUES = 2**22  # cells × targets that are stored
MOST_SCANNED, HEAD_START = 100, 1.0  # inputs that are tried alone, and the best one's log chance
EXPLORATION, MEMORY = 0.05, 0.998  # the step of the inputs' log chances, and their decay
LEAST_TRUST = 0.5  # the least β
LEAST_GAIN = 0.005  # the fall in log held-out RMSE for which the tilings are kept


class Tiling(NamedTuple):
    """One tiling: the inputs that it divides, its part of `Tiles.grids`, and its cell count."""

    columns: Tensor
    grid: Tensor
    size: int


def fit_tiles(x: Tensor, y: Tensor, g: Tensor, folds: Folds, seed: int) -> tuple[Tiles, Tensor]:
    """Return the tilings, and the members' outputs `g`, shape (K, n, d), corrected by them."""
    (n, d), run = y.shape, _Boosting(x, y, g, folds)
    grids = _Grids(x.shape[1], min(MOST_HALVINGS, int(math.log2(n)) + 1), seed)
    if x.shape[1] <= MOST_SCANNED:
        gains = torch.tensor([run.step(each)[2] for each in grids.alone()]).clamp(min=0)
        grids.logits = (HEAD_START * gains / gains.max()).nan_to_num()
    lowest, lengths = run.fit_trust(1.0) - LEAST_GAIN, torch.zeros(d, dtype=torch.long)
    tiles, kept, values = Tiles(d), run.left.clone(), list[Tensor]()
    with torch.inference_mode():  # which makes each of the many small calls cheaper
        while (
            len(values) < min(MOST_TILINGS, int(lengths.max()) + PATIENCE)
            and grids.size * d < MOST_VALUES
        ):
            own, change, gain = run.step(grids.draw())
            run.left -= change
            grids.reward(gain)
            values.append(own)
            if not len(values) % CHECKED:  # each target keeps its own best number of tilings
                error = run.fit_trust(LEAST_TRUST)
                better, lowest = error < lowest, lowest.minimum(error)
                lengths[better], tiles.trust[better] = len(values), run.trust[better]
                kept[:, :, better] = run.left[:, :, better]
    if not (count := int(lengths.max())):
        return tiles, g
    tiles.columns, tiles.grids, tiles.starts = grids.first(count)
    used = [each * (t < lengths) for t, each in enumerate(values[:count])]
    tiles.values = _combined(torch.cat(used), tiles.trust)
    return tiles, y - _combined(kept.movedim(-1, 0), tiles.trust)


class _Boosting:
    """Holds the residuals `left` of each member's y - g and g, (n, 2, d, K), and β as `trust`."""

    def __init__(self, x: Tensor, y: Tensor, g: Tensor, folds: Folds) -> None:
        self.u = squashed(x).T.contiguous()
        self.left = torch.stack([y - g, g], 2).movedim(0, -1).contiguous()
        weights = torch.ones(len(y)) if folds.weights is None else folds.weights
        self.weights = weights[:, None].to(y)
        self.trains = ~folds.held_out.T * self.weights
        self.held_out = (folds.held_out / folds.held_out.sum(0)).T[:, None].to(y)
        self.fit_trust(1.0)

    def step(self, tiling: Tiling) -> tuple[Tensor, Tensor, float]:
        """Return the cells' values, each member's change on each row, and the held-out gain."""
        grid = tiling.grid[..., None]
        place = cells(self.u[tiling.columns].mul_(grid[0]), grid)
        counts, sums = (
            each.new_zeros(tiling.size, *each.shape[1:]).index_add_(0, place, each)
            for each in (self.trains, self.left * self.trains[:, None, None])
        )
        filled = place.bincount(minlength=tiling.size) >= FEWEST_ROWS
        values = sums * (RATE * filled[:, None] / (counts + PENALTY))[:, None, None]
        change = values.index_select(0, place)
        errors, own = (_combined(self._unseen(each), self.trust) for each in (self.left, change))
        gain = (self.weights * own * (2 * errors - own)).sum(0) / self.squares
        return values.mean(-1), change, gain.mean().item()

    def fit_trust(self, least: float) -> Tensor:
        """Choose β between `least` and 1. Return the log of each target's held-out RMSE."""
        own, networks = (pair := self._unseen(self.left)).unbind(1)
        weighted = self.weights * networks
        slope = (weighted * own).sum(0) / ((weighted * networks).sum(0) + 1e-30)
        self.trust = (1 + slope).clamp(least, 1)
        self.squares = (self.weights * _combined(pair, self.trust).square()).sum(0) + 1e-30
        return self.squares.log() / 2

    def _unseen(self, values: Tensor) -> Tensor:
        """Average over the members that held each row out."""
        return (values.flatten(1, 2) * self.held_out).sum(-1).view(values.shape[:-1])


class _Grids:
    """Draws tilings, and learns by REINFORCE which inputs are worth halving."""

    def __init__(self, inputs: int, halvings: int, seed: int) -> None:
        self.logits, self.halvings = torch.zeros(inputs), halvings
        self.generator = torch.Generator().manual_seed(derive_seed(seed, "tiles"))
        self.drawn: list[Tiling] = []
        self.size, self.gains = 0, list[float]()

    def alone(self) -> list[Tiling]:
        """Return a fine tiling of each input by itself."""
        times = max(1, self.halvings - COARSER)
        return [self._tiling(times * own) for own in torch.eye(len(self.logits))]

    def draw(self) -> Tiling:
        fewer = int(torch.randint(COARSER + 1, (), generator=self.generator))
        count = len(self.drawn)
        # Only a rough tiling has a cell for a rare group.
        times = max(1, self.halvings - fewer) if count % ROUGH else 1 + fewer // 2
        # Pólya's urn, so that some tilings divide one or two inputs finely, however many there are.
        chances, halved = self.logits.softmax(0), torch.zeros_like(self.logits)
        start, one, race = URNS[count % len(URNS)] * chances, torch.ones(1), chances.clone()
        for _ in range(times):  # this is `multinomial`, without its slow checks
            race.exponential_(generator=self.generator)
            halved.index_add_(0, ((start + halved) / race).argmax(0, True), one)
        self._direction = (halved - times * chances) / times**0.5
        self.drawn.append(self._tiling(halved))
        self.size += self.drawn[-1].size
        return self.drawn[-1]

    def reward(self, gain: float) -> None:
        """Update the inputs' chances by the last tiling's gain, standardised by recent gains."""
        self.gains.append(gain)
        spread, usual = torch.std_mean(torch.tensor(self.gains[-20:]), correction=0)
        advantage = ((gain - usual) / spread).nan_to_num(0, 0, 0)
        self.logits = MEMORY * self.logits + EXPLORATION * advantage * self._direction

    def first(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first `count` tilings, in the form of `Tiles`."""
        columns, grids, sizes = zip(*self.drawn[:count], strict=True)
        padded = pad_sequence([grid.T for grid in grids]).permute(2, 1, 0).contiguous()
        starts = torch.tensor([0, *sizes[:-1]]).cumsum(0)
        return pad_sequence([*columns], batch_first=True), padded, starts

    def _tiling(self, halved: Tensor) -> Tiling:
        parts = 2 ** halved[columns := halved.nonzero()[:, 0]]
        offsets = 0.999 * torch.rand(len(columns), generator=self.generator)
        grid = torch.stack([parts - 1, offsets, parts.cumprod(0) / parts])
        return Tiling(columns, grid, int(parts.prod()))


def _combined(pair: Tensor, trust: Tensor) -> Tensor:
    """Turn values for y - g and for g, shape (..., 2, d), into values for y - β g."""
    return pair[..., 0, :] + (1 - trust) * pair[..., 1, :]
