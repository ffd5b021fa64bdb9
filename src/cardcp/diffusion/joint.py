"""The joint distribution of several targets, with the density of a mixture or of the ODE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.likelihood import flow
from cardcp.diffusion.samplers import ClosedForm
from cardcp.distributions.draws import Draws
from cardcp.distributions.factors import FactorMixture
from cardcp.randomness import RowRandom
from cardcp.rowwise import Rowwise

FLOW_POINTS = 2048  # points that go through the ODE at once


@dataclass(frozen=True)
class Joint(Rowwise):
    """The `Distribution` of centre + scale · r, in the network's units. Draws are made on demand.

    Attributes:
        encoding: On the CPU. Its context starts with the `packed` mixture of r.
        columns: The width of that packed mixture.
        rank: The rank of its loadings.
        learned: Whether a network corrects that mixture's denoiser. If so the density is the
            ODE's, and the mixture gives only the point prediction and the scale of a score.
        sampling: The `Sampling` that was asked for.
    """

    denoiser: Denoiser
    encoding: Encoding
    keys: Tensor
    sampling: Any
    columns: int
    rank: int
    learned: bool

    @cached_property
    def mixture(self) -> FactorMixture:
        centre, scale = self.encoding.centre.double(), self.encoding.scale.double()
        flat = self.encoding.context[:, : self.columns].double()
        return FactorMixture.unpacked(flat, self.rank, centre.shape[1]).affine(centre, scale)

    @property
    def closed_form(self) -> bool:
        return not self.learned and isinstance(self.sampling.sampler, ClosedForm)

    @cached_property
    def draws(self) -> Tensor:
        if self.closed_form:
            return self.mixture.sample(RowRandom(self.keys, "draws"), self.sampling.n_samples)
        context, sampling = self.encoding.context.to(self.denoiser.error_scale), self.sampling
        return sampling.draws(self.denoiser, replace(self.encoding, context=context), self.keys)

    @property
    def mean(self) -> Tensor:
        return self.mixture.average(self.mixture.means)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(self.draws).mean(1)

    def quantiles(self, levels: Tensor) -> Tensor:
        return (self.mixture if self.closed_form else Draws(self.draws)).quantiles(levels)

    def cdf(self, y: Tensor) -> Tensor:
        return (self.mixture if self.closed_form else Draws(self.draws)).cdf(y)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_density(y[:, None])[:, 0]

    def log_density(self, y: Tensor) -> Tensor:
        """Return the log density at `y`, shape (n, m, d), as shape (n, m)."""
        if self.learned:
            return self.to_noise(y)[1]
        return torch.cat([self.mixture[i].log_prob(y[i]) for i in self.chunks(y.shape[1])])

    def to_noise(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise that the ODE takes to `y`, shape (n, m, d), and the log density at y."""
        r = (y - self.encoding.centre[:, None]) / self.encoding.scale[:, None]
        return self._flow(r, to_noise=True)

    def from_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return where the ODE takes `noise`, shape (n, m, d), and the log density there."""
        r, log_density = self._flow(noise, to_noise=False)
        return self.encoding.centre[:, None] + self.encoding.scale[:, None] * r, log_density

    def chunks(self, points: int) -> list[slice]:
        """Split the rows into chunks that are small enough for `points` points in each row."""
        most = FLOW_POINTS // points if self.learned else len(self.keys)
        return self.mixture.chunks(points, most)

    def _flow(self, r: Tensor, to_noise: bool) -> tuple[Tensor, Tensor]:
        parts = (
            flow(self.denoiser, self.encoding.context[i], self.keys[i], r[i], to_noise=to_noise)
            for i in self.chunks(r.shape[1])
        )
        ends, log_density = map(torch.cat, zip(*parts, strict=True))
        return ends, log_density - self.encoding.scale.log().sum(1, keepdim=True)
