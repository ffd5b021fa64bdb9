"""NCP's two weightings, and the search for the one that gives the smallest regions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cardcp.conformal.neighbourhoods import Candidates, Neighbourhoods, Reference, grid_of
from cardcp.conformal.threshold import threshold

MOST_TRIAL_ROWS = 4000  # reference rows on which kernels are tried
MOST_TRIAL_DISTANCES = 2**25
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

    Attributes:
        rows: Their numbers among the reference rows.
    """

    def __init__(self, features: Tensor, scores: Tensor, alpha: float, seed: int) -> None:
        """Take the reference rows in order of score."""
        count = min(MOST_TRIAL_ROWS, max(1, MOST_TRIAL_DISTANCES // len(scores)))
        order = torch.randperm(len(scores), generator=torch.Generator().manual_seed(seed))
        self.rows = order[:count].to(scores.device)
        reference = Reference(features, scores, grid_of(features))
        parts = reference.candidates(features[self.rows], self.rows)
        squared = torch.cat([part.squared for _, part in parts])
        self.candidates = Candidates(squared, scores.expand(len(squared), -1))
        self.scores, self.alpha = scores[self.rows], alpha

    def options(self, given: Kernel) -> Iterator[tuple[Kernel, Candidates]]:
        """Yield each way to complete a kernel, with as many of the candidates as it needs."""
        others = self.candidates.squared.shape[1] - 1
        if given.weighting != "ball":
            ks = [given.k] if given.k else [min(math.ceil(m / self.alpha), others) for m in MISSES]
            widest = self.candidates.nearest(min(max(ks), others))
            for k in dict.fromkeys(ks):
                near = widest.nearest(min(k, others))
                unit = _length(near.squared.amax(1)).mean().item()
                for bandwidth in [given.bandwidth] if given.bandwidth else BANDWIDTHS:
                    yield Kernel("exponential", k, given.bandwidth or bandwidth * unit), near
        if given.weighting != "exponential":
            pairs = self.candidates.squared[:100].flatten()
            pairs = _length(pairs[pairs.isfinite()]).sort().values
            for share in SHARES:
                yield Kernel("ball", radius=pairs[int(share * len(pairs))].item()), self.candidates

    def best(self, given: Kernel, mean_size: Callable[[Tensor], float]) -> tuple[Kernel, bool]:
        """Return the kernel with the smallest regions, and whether they are smaller than CP's.

        Args:
            given: What the user has fixed.
            mean_size: Of the regions of `rows`, given a threshold for each.
        """
        results = []
        for kernel, candidates in self.options(given):
            near = kernel.weigh(candidates)
            levels = near.level(self.scores)
            # If many rows score above all their neighbours, the threshold may turn out infinite.
            risky = bool((levels == 1).double().mean() > self.alpha / 2)
            size = mean_size(near.threshold(threshold(levels, self.alpha)))
            results.append((risky, size, kernel))
        risky, size, kernel = min(results, key=lambda result: result[:2])
        plain = mean_size(threshold(self.scores, self.alpha).expand(len(self.rows)))
        return kernel, not risky and size < plain


def _length(squared: Tensor) -> Tensor:
    return squared.double().clamp(min=1e-200).sqrt()
