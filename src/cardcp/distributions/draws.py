"""A distribution known only through its draws: several targets, or a stochastic sampler."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cardcp.rowwise import Rowwise


@dataclass(frozen=True)
class Draws(Rowwise):
    """The `Distribution` of N draws per row, shape (n, N, d)."""

    draws: Tensor

    @property
    def mean(self) -> Tensor:
        return self.draws.mean(1)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mean of a function of points y, shape (n, any, d), as shape (n, d)."""
        return function(self.draws).mean(1)

    @property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """About √N cells, each with the same number of draws."""
        count = self.draws.shape[1]
        places = torch.linspace(0, count - 1, math.isqrt(count) + 1).round().long()
        edges = self.draws[..., 0].sort(1).values[:, places]
        return edges, (places.diff() / (count + 1) / edges.diff()).nan_to_num(posinf=0.0)

    def quantiles(self, levels: Tensor) -> Tensor:
        return self.draws.quantile(levels.to(self.draws), dim=1).movedim(0, 1)

    def cdf(self, y: Tensor) -> Tensor:
        return (self.draws <= y[:, None]).double().mean(1)

    def log_prob(self, y: Tensor) -> Tensor:
        """A Gaussian kernel estimate, with the draws' covariance shrunk by Scott's rule."""
        _, count, d = self.draws.shape
        centred = self.draws - self.mean[:, None]
        covariance = centred.mT @ centred / (count - 1) * count ** (-2 / (d + 4))
        jitter = covariance.diagonal(dim1=1, dim2=2) * 1e-9 + 1e-300
        root = torch.linalg.cholesky(covariance + jitter.diag_embed())
        white = torch.linalg.solve_triangular(root, (y[:, None] - self.draws).mT, upper=False)
        log_volume = root.diagonal(dim1=1, dim2=2).log().sum(1) + d / 2 * math.log(2 * math.pi)
        return (-white.square().sum(1) / 2).logsumexp(1) - math.log(count) - log_volume
