"""NCP's two weightings, and the search for the one that gives the smallest regions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cardcp.conformal.neighbourhoods import (
    CACHED_CELLS,
    CELLS,
    Candidates,
    Neighbourhoods,
    Reference,
    grid_of,
)
from cardcp.conformal.threshold import threshold

TRIAL_ROWS = 2000  # reference rows on which kernels are tried
RARE = 0.05  # below this alpha there are twice as many, since few of them are missed
RADIUS_ROWS = 100  # trial rows whose distances give the radii
# What is tried. The first of each is taken when there are too few rows to tune.
MISSES = (10, 2.5, 5, 20, 40)  # k, as the number of neighbours that may be missed: k · alpha
BANDWIDTHS = (3, 0.3, 1, 100)  # in units of the mean distance to the k-th neighbour
SHARES = (0.2, 0.02, 0.05, 0.1, 0.4, 0.7)  # radii, as the share of all pairs that lie within


@dataclass(frozen=True)
class Kernel:
    """A `ball` of some radius, or `exponential` weights on the k nearest. A None is tuned."""

    weighting: str | None
    k: int | None = None
    bandwidth: float | None = None
    radius: float | None = None

    @property
    def has_extent(self) -> bool:
        return (self.radius if self.weighting == "ball" else self.k) is not None

    @property
    def is_complete(self) -> bool:
        return self.has_extent and (self.weighting == "ball" or self.bandwidth is not None)

    def weigh(self, candidates: Candidates) -> Neighbourhoods:
        if self.weighting == "ball":
            assert self.radius is not None
            return candidates.ball(self.radius)
        assert self.k is not None and self.bandwidth is not None
        return candidates.exponential(self.k, self.bandwidth)


class Trial:
    """Some reference rows, each of which takes its neighbours from all the others.

    Distances are measured again in each pass over the rows, so that few are held at once.

    Attributes:
        rows: Their numbers among the reference rows.
    """

    def __init__(self, features: Tensor, scores: Tensor, alpha: float, seed: int) -> None:
        """Take the reference rows in order of score."""
        order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed))
        self.rows = order[: 2 * TRIAL_ROWS if alpha < RARE else TRIAL_ROWS].to(scores.device)
        self.reference = Reference(features, scores, grid_of(features))
        self.features, self.scores, self.alpha = features[self.rows], scores[self.rows], alpha

    def options(self, given: Kernel) -> Iterator[Kernel]:
        """Yield each way to complete a kernel."""
        others = len(self.reference.scores) - 1
        if given.weighting != "ball":
            ks = [given.k] if given.k else [min(math.ceil(m / self.alpha), others) for m in MISSES]
            for k, unit in self._units(ks).items():
                for bandwidth in [given.bandwidth] if given.bandwidth else BANDWIDTHS:
                    yield Kernel("exponential", k, given.bandwidth or bandwidth * unit)
        if given.weighting != "exponential":
            count = min(RADIUS_ROWS, max(1, CELLS // others))
            parts = self.reference.candidates(self.features[:count], self.rows[:count])
            pairs = torch.cat([part.squared.flatten() for _, part in parts])
            pairs = _length(pairs[pairs.isfinite()]).sort().values
            for share in SHARES:
                yield Kernel("ball", radius=pairs[int(share * len(pairs))].item())

    def best(self, given: Kernel, mean_size: Callable[[Tensor], float]) -> tuple[Kernel, bool]:
        """Return the kernel with the smallest regions, and whether they are smaller than CP's.

        Args:
            given: What the user has fixed.
            mean_size: Of the regions of `rows`, given a threshold for each.
        """
        kernels = list(self.options(given))
        levels = self.scores.new_empty(len(kernels), len(self.rows), dtype=torch.float64)
        for number, rows, near in self._neighbourhoods(kernels):
            levels[number, rows] = near.level(self.scores[rows])
        cutoffs = [threshold(each, self.alpha) for each in levels]
        thresholds = self.scores.new_empty(levels.shape)
        for number, rows, near in self._neighbourhoods(kernels):
            thresholds[number, rows] = near.threshold(cutoffs[number])
        # If many rows score above all their neighbours, the threshold may turn out infinite.
        risks = ((levels == 1).double().mean(1) > self.alpha / 2).tolist()
        results = zip(risks, map(mean_size, thresholds), kernels, strict=True)
        risky, size, kernel = min(results, key=lambda result: result[:2])
        plain = mean_size(threshold(self.scores, self.alpha).expand(len(self.rows)))
        return kernel, not risky and size < plain

    def _units(self, ks: list[int]) -> dict[int, float]:
        """Return the mean distance to the k-th neighbour, for each k."""
        squared = self.scores.new_empty(len(ks), len(self.rows), dtype=torch.float64)
        for rows, _, nearest in self._nearest(ks):
            squared[:, rows] = torch.stack([nearest[k].squared.amax(1) for k in ks])
        return {k: _length(each).mean().item() for k, each in zip(ks, squared, strict=True)}

    def _neighbourhoods(self, kernels: list[Kernel]) -> Iterator[tuple[int, slice, Neighbourhoods]]:
        """Yield each kernel's number, a slice of the rows, and their neighbourhoods."""
        for rows, everyone, nearest in self._nearest([each.k for each in kernels if each.k]):
            for number, kernel in enumerate(kernels):
                yield number, rows, kernel.weigh(nearest[kernel.k] if kernel.k else everyone)

    def _nearest(self, ks: list[int]) -> Iterator[tuple[slice, Candidates, dict[int, Candidates]]]:
        """Yield a slice of the rows, all their candidates, and the k nearest for each k."""
        for rows, everyone in self.reference.candidates(self.features, self.rows, CACHED_CELLS):
            near, nearest = everyone, {}
            for k in sorted(set(ks), reverse=True):
                near = nearest[k] = near.nearest(min(k, len(self.reference.scores) - 1))
            yield rows, everyone, nearest


def _length(squared: Tensor) -> Tensor:
    return squared.double().clamp(min=1e-200).sqrt()
