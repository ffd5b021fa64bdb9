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
SMALL_ALPHA = 0.05  # below this, twice as many trial rows are used, since misses are rare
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
    """Compares kernels by leave-one-out NCP on a random sample of the reference rows.

    Distances are measured again in each pass over the rows, so that few are held at once.

    Attributes:
        rows: The sample's indices among the reference rows.
    """

    def __init__(self, features: Tensor, scores: Tensor, alpha: float, seed: int) -> None:
        """Take the reference rows in order of score."""
        order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed))
        self.rows = order[: TRIAL_ROWS * (2 if alpha < SMALL_ALPHA else 1)].to(scores.device)
        self.reference = Reference(features, scores, grid_of(features))
        self.features, self.scores, self.alpha = features[self.rows], scores[self.rows], alpha

    def options(self, given: Kernel) -> Iterator[Kernel]:
        """Yield the kernels to try, which keep the fields of `given` that are set."""
        others = len(self.reference.scores) - 1
        if given.weighting != "ball":
            ks = [given.k] if given.k else [min(math.ceil(m / self.alpha), others) for m in MISSES]
            for k, unit in self._kth_distances(ks).items():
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
            given: The fields that the user has set.
            mean_size: Returns the mean size of the regions of `rows`, given a threshold for each.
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

    def _kth_distances(self, ks: list[int]) -> dict[int, float]:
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
