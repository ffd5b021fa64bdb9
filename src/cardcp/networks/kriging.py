"""Correcting a network by its errors on the nearest training rows.

Around a row x, the targets are taken as y = β g(x) + a Gaussian process, where g is the network.
Given the k nearest training rows, the best linear prediction is

    f(x) = β g(x) + Σ_j w_j (y_j - β g(x_j)) + (1 - β)(1 - Σ_j w_j) ȳ,    w = (K + ν I)⁻¹ k(x),

with ȳ the neighbours' mean. At β = 1 this restores local detail that the network smoothed over. At
β = 0 it ignores the network, which suits a small and noisy table. The kernel (1 + s d) e^(-d) runs
from Laplace's to Matérn's 3/2 as s goes from 0 to 1, and d has a length scale for each input.

Shapes: n rows, k neighbours, p inputs, d targets.
"""

import math

import torch
from torch import Tensor, nn

from cardcp.networks.buffers import take_saved_shapes

LEAST_NUGGET = 1e-3  # keeps the system solvable where rows repeat
SYSTEMS = 128  # solved at once, so that their matrices stay in cache
DISTANCES = 2**20  # computed at once


class Kernel(nn.Module):
    """The length scales, s, ν and β."""

    def __init__(self, inputs: int, targets: int) -> None:
        super().__init__()
        self.relevance = nn.Parameter(torch.zeros(inputs))  # each input's log scale, less `common`
        self.common = nn.Parameter(torch.tensor(-0.5 * math.log(inputs)))
        self.smoothness = nn.Parameter(torch.tensor(0.0))
        self.nugget = nn.Parameter(torch.tensor(-1.0))
        self.trust = nn.Parameter(torch.ones(targets))

    def scaled(self, x: Tensor) -> Tensor:
        return x * (self.relevance + self.common).exp()

    def weights(self, x: Tensor, known: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """Return the kriging weights of each row's `neighbours`, which are indices into `known`.

        Returns:
            w, shape (n, k), and the log variance, shape (n, 1): the log of the share of the
            process's variance that the neighbours do not explain.
        """
        offsets = self.scaled(known[neighbours] - x[:, None])
        to_row = offsets.square().sum(-1)
        between = torch.baddbmm(to_row[..., None] + to_row[:, None], offsets, offsets.mT, alpha=-2)
        nugget = (self.nugget.exp() + LEAST_NUGGET) * torch.eye(to_row.shape[1], device=x.device)
        covariances = self._covariance(to_row)
        w = torch.linalg.solve_ex(self._covariance(between) + nugget, covariances).result
        left = (1 - (w * covariances).sum(1, keepdim=True)).clamp(min=0)
        return w, (left + LEAST_NUGGET).log()

    def forward(self, g: Tensor, near_g: Tensor, near_y: Tensor, w: Tensor) -> Tensor:
        """Return f from g at the rows, shape (..., n, d), and at neighbours, (..., n, k, d)."""
        beta, w = self.trust.sigmoid(), w[..., None]
        local = (w * (near_y - beta * near_g)).sum(-2)
        return beta * g + local + (1 - beta) * (1 - w.sum(-2)) * near_y.mean(-2)

    def _covariance(self, squared: Tensor) -> Tensor:
        distance = squared.clamp(min=1e-8).sqrt()
        return (1 + self.smoothness.sigmoid() * distance) * (-distance).exp()


class Kriging(nn.Module):
    """The fitted kernel, with the training rows that it reads. With no rows it changes nothing."""

    def __init__(self, inputs: int, targets: int, k: int) -> None:
        super().__init__()
        self.k, self.kernel = k, Kernel(inputs, targets).requires_grad_(False)
        self.x: Tensor = nn.Buffer(torch.empty(0, inputs))
        self.y: Tensor = nn.Buffer(torch.empty(0, targets))
        self.g: Tensor = nn.Buffer(torch.empty(0, targets))
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def keep(self, kernel: Kernel, x: Tensor, y: Tensor, g: Tensor) -> None:
        """Take a fitted kernel, the training rows, and the network's outputs on them."""
        self.kernel.load_state_dict(kernel.state_dict())
        self.x, self.y, self.g = x, y, g

    def forward(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """Return f, shape (n, d), and the log variance, (n, 1), given the network's outputs."""
        if not len(self.x):
            return g, g.new_zeros(len(g), 1)
        x, known, scaled = x.double(), self.x.double(), self.kernel.scaled
        near = nearest(scaled(x), scaled(known), min(self.k, len(known)))
        chunks = zip(x.split(SYSTEMS), near.split(SYSTEMS), strict=True)
        parts = [self.kernel.weights(rows, known, own) for rows, own in chunks]
        w, log_variance = map(torch.cat, zip(*parts, strict=True))
        return self.kernel(g, self.g[near], self.y[near], w).to(g), log_variance.to(g)


def nearest(
    x: Tensor, known: Tensor, k: int, groups: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Return the numbers of each row's k nearest `known` rows, shape (n, k).

    With the `groups` of both, no row has a neighbour in its own group. Ties go to the earlier row,
    by a margin far above double precision's rounding, so the batch cannot matter.
    """
    norms, found = known.square().sum(1), []
    order = torch.linspace(0, 1e-7, len(known), dtype=known.dtype, device=known.device)
    norms = norms + order * (1 + norms.mean())
    for rows in torch.arange(len(x), device=x.device).split(max(1, DISTANCES // len(known))):
        distances = torch.addmm(norms, x[rows], known.T, alpha=-2)
        if groups is not None:
            distances.masked_fill_(groups[0][rows, None] == groups[1], math.inf)
        found.append(distances.topk(k, largest=False).indices)
    return torch.cat(found)
