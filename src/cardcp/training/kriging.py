"""Fitting the kriging of f_φ's errors, by predicting each training row from the others.

A row is predicted by the members that held it out, from neighbours other than itself, with a
kernel fitted to the other half of the rows. So its error is like that of a new row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cardcp.folds import Folds
from cardcp.networks.kriging import Kernel, nearest
from cardcp.randomness import derive_seed

STEPS, BATCH, RATE = 40, 128, 0.15
LEAST_GAIN = 0.01  # the fall in log held-out RMSE that is worth storing the training rows
CHUNK = 512


class Corrected(NamedTuple):
    """Each member's f on training rows, (K, n, d), their log variance, (n, 1), and the kernel."""

    members: Tensor
    log_variance: Tensor
    kernel: Kernel | None


@dataclass(frozen=True)
class Sample:
    """The encoded training rows, each member's outputs `g` on them, and each row's group."""

    x: Tensor
    y: Tensor
    g: Tensor
    folds: Folds
    groups: Tensor

    def corrected(self, kernel: Kernel, rows: Tensor, k: int) -> Corrected:
        with torch.no_grad():
            scaled = kernel.scaled(self.x)
            near = nearest(scaled[rows], scaled, k, (self.groups[rows], self.groups))
        w, log_variance = kernel.weights(self.x[rows], self.x, near)
        members = kernel(self.g[:, rows], self.g[:, near], self.y[near], w)
        return Corrected(members, log_variance, kernel)

    def error(self, members: Tensor, rows: Tensor) -> Tensor:
        """Return the mean over the targets of the log of the held-out RMSE."""
        errors = self.folds[rows].average(members) - self.y[rows]
        return (errors.square().mean(0) + 1e-30).log().mean() / 2


def fit_kriging(sample: Sample, k: int, seed: int) -> Corrected:
    """Return the training rows corrected, or if that does not help, unchanged with no kernel."""
    n, unseen = len(sample.y), sample.folds.unseen(len(sample.y))
    k = min(k, n - int(sample.groups.bincount().max()))
    unchanged = Corrected(sample.g, torch.zeros(n, 1), None)
    if k < 1 or len(unseen) < 4:
        return unchanged
    generator = torch.Generator().manual_seed(derive_seed(seed, "kriging"))
    halves = torch.randperm(n, generator=generator).chunk(2)
    kernels = [_fitted(sample, half[torch.isin(half, unseen)], k, generator) for half in halves]

    members, log_variance = torch.empty_like(sample.g), torch.empty(n, 1)
    with torch.no_grad():
        for kernel, others in zip(kernels, reversed(halves), strict=True):
            for rows in others.split(CHUNK):
                members[:, rows], log_variance[rows], _ = sample.corrected(kernel, rows, k)
    before, after = (sample.error(each[:, unseen], unseen) for each in (sample.g, members))
    if not after < before - LEAST_GAIN:
        return unchanged
    first, second = (kernel.state_dict() for kernel in kernels)
    kernels[0].load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    return Corrected(members, log_variance, kernels[0])


@torch.enable_grad()
def _fitted(sample: Sample, pool: Tensor, k: int, generator: torch.Generator) -> Kernel:
    kernel = Kernel(sample.x.shape[1], sample.y.shape[1])
    optimizer = torch.optim.Adam(kernel.parameters(), betas=(0.8, 0.95))
    for step in range(STEPS if len(pool) else 0):
        rows = pool[torch.randperm(len(pool), generator=generator)[:BATCH]]
        error = sample.error(sample.corrected(kernel, rows, k).members, rows)
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
        optimizer.zero_grad()
        (error + kernel.relevance.square().sum() / len(sample.y)).backward()
        optimizer.step()
    return kernel
