"""Boosting the tilings that correct f_φ's networks.

Every member fills the same cells from its own training rows. The cells are drawn at random, not
fitted, so the rows that a member holds out err as new rows will, and one set of tilings serves all
members. Only the chance of dividing each input is learned, from how well the tilings so far did.

Boosting is linear in its targets. So y - g and g are boosted side by side, and β is chosen after.
Shapes: n rows, K members, d targets.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.folds import Folds
from cardcp.networks.tiles import Tiles, cells, squashed
from cardcp.randomness import derive_seed

FEWEST_ROWS = 5  # of a cell that holds a value
MOST_HALVINGS, COARSER = 12, 4  # a tiling has about twice as many cells as rows, or 2⁴ times fewer
ROUGH = 4  # one tiling in so many has at most eight cells
RATE, PENALTY = 0.15, 3.0  # the learning rate, and the L2 penalty on a cell
MOST_TILINGS, CHECKED, PATIENCE = 500, 10, 100
MOST_VALUES = 2**22  # that are stored
EXPLORATION, MEMORY = 0.1, 0.998  # the step of the inputs' log chances, and their decay
LEAST_TRUST = 0.5
LEAST_GAIN = 0.005  # in held-out error, for which the tilings are worth their time


def fit_tiles(x: Tensor, y: Tensor, g: Tensor, folds: Folds, seed: int) -> tuple[Tiles, Tensor]:
    """Return the tilings, and the members' outputs `g`, shape (K, n, d), corrected by them."""
    (n, d), u = y.shape, squashed(x)
    weights = (torch.ones(n) if folds.weights is None else folds.weights.float())[:, None]
    trains, held_out = ((rows.T * weights) for rows in (~folds.held_out, folds.held_out))
    left = torch.stack([y - g, g], 2).movedim(0, -1).contiguous()  # shape (n, 2, d, K)
    grids = _Grids(x.shape[1], min(MOST_HALVINGS, int(math.log2(n)) + 1), seed)
    start, _, squares = _fit(left, held_out, 1.0)
    trust, best, kept = torch.ones(d), (start - LEAST_GAIN, 0), None
    values: list[Tensor] = []
    while len(values) < min(MOST_TILINGS, best[1] + PATIENCE) and grids.size * d < MOST_VALUES:
        columns, grid, size = grids.draw()
        place, weighted = cells(u[:, columns], grid), left * trains[:, None, None]
        counts, sums = (_totals(each, place, size) for each in (trains, weighted))
        shrunk = (place.bincount(minlength=size) >= FEWEST_ROWS)[:, None] / (counts + PENALTY)
        # How far the errors of different rows of a cell agree, which noise alone does not.
        own, total = (_errors(each[..., 0], trust) for each in (weighted, sums))
        agreed = shrunk[:, 0] @ total.square() - shrunk[place, 0] @ own.square()
        grids.reward((agreed / squares).mean().item())
        step = RATE * sums * shrunk[:, None, None]
        left -= step.index_select(0, place)
        values.append(step.mean(-1))
        if not len(values) % CHECKED:
            error, trust, _ = _fit(left, held_out, LEAST_TRUST)
            if error < best[0]:
                best, kept = (error, len(values)), (trust, left.clone())
    tiles = Tiles(d)
    if kept is None:
        return tiles, g
    tiles.trust, left = kept
    tiles.columns, tiles.grids, tiles.starts = grids.first(best[1])
    tiles.values = _errors(torch.cat(values[: best[1]]), tiles.trust)
    return tiles, y - _errors(left.movedim(-1, 0), tiles.trust)


class _Grids:
    """Draws tilings, and learns by REINFORCE which inputs are worth halving."""

    def __init__(self, inputs: int, halvings: int, seed: int) -> None:
        self.logits, self.halvings = torch.zeros(inputs), halvings
        self.generator = torch.Generator().manual_seed(derive_seed(seed, "tiles"))
        self.drawn: list[tuple[Tensor, Tensor, int]] = []
        self.size, self.gains = 0, list[float]()

    def draw(self) -> tuple[Tensor, Tensor, int]:
        """Return a tiling's columns and grid, and where its cells end."""
        fewer = int(torch.randint(COARSER + 1, (), generator=self.generator))
        chances, times = self.logits.softmax(0), max(1, self.halvings - fewer)
        if not len(self.drawn) % ROUGH:  # only a rough one has a cell for a rare group
            times = 1 + fewer // 2
        halved = chances.multinomial(times, True, generator=self.generator)
        halved = halved.bincount(minlength=len(chances))
        self._direction = (halved - times * chances) / times**0.5
        columns = halved.nonzero()[:, 0]
        parts = 2.0 ** halved[columns]
        offsets = 0.999 * torch.rand(len(columns), generator=self.generator)
        grid = torch.stack([parts - 1, offsets, parts.cumprod(0) / parts])
        self.drawn.append((columns, grid, self.size))
        self.size += 2**times
        return columns, grid, 2**times

    def reward(self, gain: float) -> None:
        """Take the last tiling's gain, which counts by how it compares with those before it."""
        self.gains.append(gain)
        spread, usual = torch.std_mean(torch.tensor(self.gains[-20:]), correction=0)
        advantage = ((gain - usual) / spread).nan_to_num(0, 0, 0)
        self.logits = MEMORY * self.logits + EXPLORATION * advantage * self._direction

    def first(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return so many tilings, as `Tiles` holds them."""
        columns, grids, starts = zip(*self.drawn[:count], strict=True)
        width = max(map(len, columns))
        wide = ([pad(v, (0, width - v.shape[-1])) for v in each] for each in (columns, grids))
        return torch.stack(next(wide)), torch.stack(next(wide), 1), torch.tensor(starts)


def _totals(values: Tensor, place: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_add_(0, place, values)


def _errors(pair: Tensor, trust: Tensor) -> Tensor:
    """Combine what belongs to y - g and to g, shape (..., 2, d), into what belongs to y - β g."""
    return pair[..., 0, :] + (1 - trust) * pair[..., 1, :]


def _fit(left: Tensor, held_out: Tensor, least: float) -> tuple[float, Tensor, Tensor]:
    """Return the mean log of the held-out RMSEs, under the best β. Then β, and the squares."""
    weights = held_out.amax(1, keepdim=True)
    pair = (left * (held_out > 0)[:, None, None]).sum(-1) / (held_out > 0).sum(1)[:, None, None]
    own, networks = pair.unbind(1)
    slope = (weights * own * networks).sum(0) / ((weights * networks.square()).sum(0) + 1e-30)
    trust = (1 + slope).clamp(least, 1)
    squares = (weights * _errors(pair, trust).square()).sum(0) + 1e-30
    return squares.log().mean().item() / 2, trust, squares
