"""Mixtures of Gaussians with covariances Σ = diag(D) + UᵀU, where U has k rows.

With k = d - 1 that is any covariance. Noising keeps the form, and by Woodbury's identity no more
than a k × k matrix is ever inverted, so the cost grows only linearly with the targets.

Shapes: n rows (or any leading axes), m points per row, d targets, M components.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from cardcp.randomness import RowRandom

LOG_2PI = math.log(2 * math.pi)


@dataclass(frozen=True)
class FactorMixture:
    """One mixture for each row.

    Attributes:
        log_weights: Shape (n, M).
        means: Shape (n, M, d).
        variances: D, likewise.
        loadings: U, shape (n, M, k, d).
    """

    log_weights: Tensor
    means: Tensor
    variances: Tensor
    loadings: Tensor

    @classmethod
    def unpacked(cls, flat: Tensor, rank: int, d: int) -> Self:
        """Undo `packed`."""
        each = flat.unflatten(-1, (-1, 1 + (2 + rank) * d))
        rest = each[..., 1:].unflatten(-1, (-1, d))
        return cls(each[..., 0], rest[..., 0, :], rest[..., 1, :], rest[..., 2:, :])

    def packed(self) -> Tensor:
        """Return shape (n, any). Joining such columns pools the components."""
        parts = self.log_weights[..., None], self.means, self.variances, self.loadings.flatten(-2)
        return torch.cat(parts, -1).flatten(-2)

    def __getitem__(self, index: Any) -> "FactorMixture":
        return self.map(lambda part: part[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "FactorMixture":
        parts = self.log_weights, self.means, self.variances, self.loadings
        return FactorMixture(*map(function, parts))

    @cached_property
    def marginal_sds(self) -> Tensor:
        """The root of each Σ's diagonal, shape (n, M, d)."""
        return (self.variances + self.loadings.square().sum(-2)).sqrt()

    @property
    def log_peaks(self) -> Tensor:
        """Each component's weighted log density at its mean, shape (n, M)."""
        return self._factorised()[0]

    def average(self, values: Tensor) -> Tensor:
        """Weigh the components' values, shape (n, M, d), to give shape (n, d)."""
        return (self.log_weights.exp()[..., None] * values).sum(-2)

    def affine(self, shift: Tensor, scale: Tensor) -> "FactorMixture":
        """Return the mixture of shift + scale · y. Both broadcast to shape (n, d)."""
        shift, scale = shift[..., None, :], scale[..., None, :]
        parts = self.variances * scale.square(), self.loadings * scale[..., None, :]
        return FactorMixture(self.log_weights, shift + scale * self.means, *parts)

    def widened(self, factor: Tensor) -> "FactorMixture":
        """Multiply each component's sd by `factor`, which broadcasts to shape (n, M)."""
        factor = factor[..., None]
        parts = self.variances * factor.square(), self.loadings * factor[..., None]
        return FactorMixture(self.log_weights, self.means, *parts)

    def times_covariance(self, v: Tensor) -> Tensor:
        """Return Σ v, for `v` of shape (n, M, d, m)."""
        return self.variances[..., None] * v + self.loadings.mT @ (self.loadings @ v)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log density at `y`, shape (n, m, d), as shape (n, m)."""
        return self._components(y)[0].logsumexp(-2)

    def cdf(self, y: Tensor) -> Tensor:
        """Return each target's P(Y ≤ y), in the shape of `y`, (..., n, d)."""
        return self.average(torch.special.ndtr((y[..., None, :] - self.means) / self.marginal_sds))

    def denoise(self, r_t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return E[r_0 | r_t] for `r_t` of shape (n, m, d). a and b have shape (1,) or (n, 1, 1).

        Noised, a component is N(a μ, V) with V = a² Σ + b² I. Given that component, the
        expectation is μ + a Σ V⁻¹ (r_t - a μ). Bayes' rule weighs the components.
        """
        parts = a * self.means, a * a * self.variances + b * b, a[..., None] * self.loadings
        log_joint, pull = FactorMixture(self.log_weights, *parts)._components(r_t)
        each = self.means[..., None] + a[..., None] * self.times_covariance(pull)
        return (log_joint.softmax(-2)[..., None, :] * each).sum(-3).mT

    def sample(self, random: RowRandom, count: int) -> Tensor:
        """Return independent draws, shape (n, count, d)."""
        n, components, rank, d = self.loadings.shape
        ends = self.log_weights.softmax(1).cumsum(1)
        chosen = torch.searchsorted(ends, random.uniform(count)).clamp(max=components - 1)
        own = self[torch.arange(n)[:, None], chosen]
        shared = (random.normal(count, rank, 1) * own.loadings).sum(2)
        return own.means + own.variances.sqrt() * random.normal(count, d) + shared

    def _components(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return log w N(y), shape (n, M, m), and Σ⁻¹ (y - μ), shape (n, M, d, m)."""
        log_peaks, regression = self._factorised()
        offset = y.mT.contiguous()[..., None, :, :] - self.means[..., None]
        factors = regression @ offset
        rest = offset - self.loadings.mT @ factors
        pull = rest / self.variances[..., None]
        distance = (rest * pull).sum(-2) + factors.square().sum(-2)
        return log_peaks[..., None] - distance / 2, pull

    def _factorised(self) -> tuple[Tensor, Tensor]:
        """Return `log_peaks`, and C⁻¹ U D⁻¹ with C = I + U D⁻¹ Uᵀ, which gives the factors of y.

        No gradient need pass through the inverse: those factors minimise the distance that they
        enter, and d log |C| = tr(C⁻¹ dC).
        """
        scaled = self.loadings / self.variances[..., None, :]
        gram = scaled @ self.loadings.mT
        inverse, log_det = _inverse_plus_identity(gram.detach())
        log_det = log_det + (inverse * (gram - gram.detach())).sum((-1, -2))
        log_det = log_det + (self.variances.log() + LOG_2PI).sum(-1)
        return self.log_weights - log_det / 2, inverse @ scaled.detach()


def _inverse_plus_identity(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return (I + G)⁻¹ and log |I + G| by Gauss-Jordan sweeps, faster than LAPACK when tiny."""
    identity = torch.eye(gram.shape[-1], dtype=torch.float64, device=gram.device)
    matrix = (gram + identity).movedim((-2, -1), (0, 1)).contiguous()
    log_det = torch.zeros_like(matrix[0, 0])
    for j in range(len(matrix)):
        pivot, column = matrix[j, j].clamp(min=1), matrix[j].clone()  # below 1 only by rounding
        matrix.addcmul_(column[:, None], column / pivot, value=-1)
        matrix[j] = matrix[:, j] = column / pivot
        matrix[j, j] = -1 / pivot
        log_det += pivot.log()
    return -matrix.movedim((0, 1), (-2, -1)).to(gram).contiguous(), log_det.to(gram)
