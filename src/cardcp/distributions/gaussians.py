"""The prediction of a model that gives Gaussians directly, with no sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from cardcp.distributions.factors import FactorMixture
from cardcp.randomness import RowRandom
from cardcp.rowwise import Rowwise

CELLS = 256  # of the histogram
NODES, WEIGHTS = (each.tolist() for each in hermegauss(16))


@dataclass(frozen=True)
class Gaussians(Rowwise):
    """The `Distribution` of an even mixture of M Gaussians with independent targets.

    Attributes:
        means: Shape (n, M, d), as are the `variances`.
        keys: The seed of each row's draws, shape (n,).
    """

    means: Tensor
    variances: Tensor
    keys: Tensor
    n_samples: int

    @cached_property
    def mixture(self) -> FactorMixture:
        even = torch.full_like(self.means[..., 0], -math.log(self.means.shape[1]))
        return FactorMixture.diagonal(even, self.means, self.variances)

    @property
    def mean(self) -> Tensor:
        return self.means.mean(1)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """By Gauss-Hermite quadrature in each component."""
        values = [function(self.means + node * self.mixture.marginal_sds).mean(1) for node in NODES]
        return torch.stack(values, -1) @ self.means.new_tensor(WEIGHTS) / sum(WEIGHTS)

    @cached_property
    def draws(self) -> Tensor:
        return self.mixture.sample(RowRandom(self.keys, "draws"), self.n_samples)

    @cached_property
    def histogram(self) -> tuple[Tensor, Tensor]:
        reach, steps = 5 * self.mixture.marginal_sds, torch.linspace(0, 1, CELLS + 1).double()
        edges = (self.means - reach).amin(1).lerp((self.means + reach).amax(1), steps)
        below = torch.cat([self.cdf(edge[:, None]) for edge in edges.T], 1)
        return edges, below.diff() / edges.diff()

    def quantiles(self, levels: Tensor) -> Tensor:
        return self.mixture.quantiles(levels)

    def cdf(self, y: Tensor) -> Tensor:
        return self.mixture.cdf(y)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.mixture.log_prob(y[:, None])[:, 0]
