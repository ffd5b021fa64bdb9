"""Weights p_j(x) over the reference rows near Φ(x), and weighted ranks and quantiles of scores."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

CELLS = 2**21  # distances held at once
CACHED_CELLS = 2**19  # the same, where they are weighed: that is faster within the CPU's cache
LONGEST = 2**25  # the largest norm, in grid steps, so that squared distances are exact in float64
WIDEST_IN_DOUBLE = 512  # without a grid, wider features are compared in single precision


@dataclass(frozen=True)
class Candidates:
    """For each of m rows, r reference rows in order of score: the squared distances to them and
    their scores, each of shape (m, r). An infinite distance marks the row itself."""

    squared: Tensor
    scores: Tensor

    def nearest(self, k: int) -> "Candidates":
        """Keep each row's k nearest, still in order of score."""
        if k >= self.squared.shape[1]:
            return self
        chosen = _smallest(self.squared, k)
        return Candidates(self.squared.gather(1, chosen), self.scores.gather(1, chosen))

    def exponential(self, k: int, bandwidth: float) -> "Neighbourhoods":
        """Weigh the k nearest by exp(-distance / bandwidth)."""
        near = self.nearest(k)
        distance = near.squared.double().clamp(min=0).sqrt_()
        weights = distance.sub_(distance.amin(1, keepdim=True)).div_(-bandwidth).exp_()
        return Neighbourhoods.of(near.scores, weights)

    def ball(self, radius: float) -> "Neighbourhoods":
        """Weigh those within the radius equally, and all of them if there are none."""
        limit = min(radius * radius, torch.finfo(self.squared.dtype).max)
        inside = torch.le(self.squared, limit, out=torch.empty_like(self.squared))
        empty = inside.sum(1) == 0
        inside[empty] = self.squared[empty].isfinite().to(inside)
        return Neighbourhoods.of(self.scores, inside)


def _smallest(values: Tensor, k: int) -> Tensor:
    """Return the columns of each row's k smallest values, rising, shape (m, k)."""
    if values.is_cpu:  # NumPy selects several times faster than `topk`
        array = values.detach().numpy()
        found = np.flatnonzero(array <= np.partition(array, k - 1)[:, k - 1, None])
        if len(found) == k * len(array):  # no row has a tie at its k-th value
            return torch.from_numpy(found % array.shape[1]).view(-1, k)
    return values.topk(k, largest=False, sorted=False).indices.sort().values


@dataclass(frozen=True)
class Neighbourhoods:
    """Each row's neighbours' scores, rising, and their cumulative weights, which end in exactly 1.

    `level` and `threshold` read the same sums, so that V ≤ threshold(û) exactly if level(V) ≤ û.
    """

    scores: Tensor
    cumulative: Tensor

    @classmethod
    def of(cls, scores: Tensor, weights: Tensor) -> "Neighbourhoods":
        """Take weights of any scale, which may be overwritten."""
        cumulative = weights.double().cumsum_(1)
        return cls(scores, cumulative.div_(cumulative[:, -1:].clone()))

    def level(self, score: Tensor) -> Tensor:
        """Return u = Σ_j p_j · 1[V_j < V] for a score V per row, shape (m,)."""
        return self.levels(score[:, None])[:, 0]

    def levels(self, scores: Tensor) -> Tensor:
        """Return `level` for several scores per row, shape (m, C)."""
        shared = len(self.scores) and not self.scores.stride(0)  # a copy would be as large as m × r
        rising = self.scores[0] if shared else self.scores
        below = torch.searchsorted(rising.contiguous(), scores.contiguous())
        return self.cumulative.gather(1, (below - 1).clamp(min=0)) * (below > 0)

    def threshold(self, level: Tensor) -> Tensor:
        """Return the smallest V_j whose cumulative weight exceeds `level`, or else infinity."""
        (rows, width), cumulative = self.cumulative.shape, self.cumulative.contiguous()
        passed = torch.searchsorted(cumulative, level.expand(rows, 1).contiguous(), right=True)
        found = self.scores.gather(1, passed.clamp(max=width - 1))
        return found.where(passed < width, math.inf)[:, 0]


def grid_of(features: Tensor) -> Tensor:
    """Return a grid for reference features of shape (r, D): its centre, then its step, (D + 1,).

    It extends well beyond the rows, except for rare outliers. The step is a power of two.
    """
    centre = features.median(0).values.double()
    spread = (features - centre).abs().amax(1)
    spread = spread[spread > 0] if spread.any() else spread + 1
    reach = min(4 * spread.max().item(), 64 * spread.quantile(0.99).item())
    power = math.ceil(math.log2(max(reach, 1e-100) * math.sqrt(len(centre)) / LONGEST))
    return pad(centre, (0, 1), value=2.0**power)


class Reference:
    """The rows from which neighbours are taken, in order of score.

    A matrix product rounds differently for each size of batch, which would decide ties between
    neighbours. So features are rounded to whole steps of a grid, on which the product is exact.
    Ties are then broken by a fixed order that is unrelated to the scores.
    """

    def __init__(self, features: Tensor, scores: Tensor, grid: Tensor) -> None:
        """Take Φ, shape (r, D), the rising scores, shape (r,), and `grid_of` Φ.

        A step of 0, which calibrators of format 1 have, centres the features without rounding.
        """
        self.scores, self.step = scores, grid[-1].item()
        single = not self.step and features.shape[1] > WIDEST_IN_DOUBLE
        self.centre = grid[:-1].float() if single else grid[:-1]
        self.centred = self._centred(features)
        norms = self.centred.square().sum(1)
        order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(0)).to(norms)
        if not self.step:  # break ties by amounts just above the rounding error
            order = (1e-4 / len(scores) if single else 1e-13) * order * (norms + norms.median())
        self.norms = norms + order

    def candidates(
        self, features: Tensor, own: Tensor | None = None, cells: int = CELLS
    ) -> Iterator[tuple[slice, Candidates]]:
        """Measure from some rows to all reference rows, a slice at a time.

        Args:
            features: Shape (m, D).
            own: If these are reference rows, their numbers. A row is never its own neighbour.
            cells: Distances in a slice. Wide features get more, or their product would be slow.
        """
        size = max(1, cells // len(self.scores), len(self.centre) // 4)
        for start in range(0, max(1, len(features)), size):
            rows = slice(start, start + size)
            centred = self._centred(features[rows])
            squared = torch.addmm(self.norms, centred, self.centred.T, alpha=-2)
            squared += centred.square().sum(1, keepdim=True)
            if self.step:
                squared *= self.step**2
            if own is not None:
                squared.scatter_(1, own[rows, None], math.inf)
            yield rows, Candidates(squared, self.scores.expand(len(squared), -1))

    def _centred(self, features: Tensor) -> Tensor:
        centred = features.to(self.centre) - self.centre
        if not self.step:
            return centred
        edge = int(LONGEST / math.sqrt(len(self.centre)))
        return centred.div_(self.step).round_().clamp_(-edge, edge)
