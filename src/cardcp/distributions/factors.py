"""The Gaussian mixture, with covariances Σ = diag(D) + UᵀU, where U has k rows.

With k = 0 the covariances are diagonal, and with k = d - 1 they are full. Adding noise keeps this
form. By Woodbury's identity only a k × k matrix is inverted, so the cost is linear in d.

Shapes: n rows (or any leading axes), m points per row, d targets, M components.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cardcp.distributions.bisection import bisect
from cardcp.randomness import RowRandom
from cardcp.rowwise import Rowwise

LOG_2PI = math.log(2 * math.pi)
NUMBERS = 2**18  # points × components × targets handled at once, so that work stays in cache


@dataclass(frozen=True)
class FactorMixture(Rowwise):
    """One mixture for each row.

    Attributes:
        log_weights: Shape (n, M).
        means: Shape (n, M, d).
        variances: D, shape (n, M, d).
        loadings: U, shape (n, M, k, d).
    """

    log_weights: Tensor
    means: Tensor
    variances: Tensor
    loadings: Tensor

    @classmethod
    def diagonal(cls, log_weights: Tensor, means: Tensor, variances: Tensor) -> Self:
        loadings = means.new_empty(*means.shape[:-1], 0, means.shape[-1])
        return cls(log_weights, means, variances, loadings)

    @classmethod
    def unpacked(cls, flat: Tensor, rank: int, d: int) -> Self:
        """Undo `packed`."""
        count = flat.shape[-1] // (1 + (2 + rank) * d)
        if not rank:
            log_weights, *rest = flat.split([count, count * d, count * d], -1)
            return cls.diagonal(log_weights, *(part.unflatten(-1, (count, d)) for part in rest))
        log_weights, *rest = flat.split([count, count * d, count * d, count * rank * d], -1)
        shapes = (count, d), (count, d), (count, rank, d)
        return cls(log_weights, *map(Tensor.unflatten, rest, (-1, -1, -1), shapes))

    def packed(self) -> Tensor:
        """Return all the parameters as one tensor, shape (n, any)."""
        parts = [self.log_weights, self.means.flatten(-2), self.variances.flatten(-2)]
        return torch.cat([*parts, self.loadings.flatten(-3)] if self.rank else parts, -1)

    @property
    def rank(self) -> int:
        return self.loadings.shape[-2]

    @property
    def marginal_variances(self) -> Tensor:
        """Each Σ's diagonal, shape (n, M, d)."""
        return self.variances + self.loadings.square().sum(-2) if self.rank else self.variances

    @cached_property
    def marginal_sds(self) -> Tensor:
        return self.marginal_variances.sqrt()

    @property
    def log_peaks(self) -> Tensor:
        """Each component's weighted log density at its mean, shape (n, M)."""
        return self._factorised()[0]

    def average(self, values: Tensor) -> Tensor:
        """Average the components' values, shape (n, M, d), by their weights: shape (n, d)."""
        return (self.log_weights.exp()[..., None] * values).sum(-2)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation, each of shape (n, d)."""
        mean = self.average(self.means)
        apart = (self.means - mean[..., None, :]).square()
        return mean, self.average(self.marginal_variances + apart).sqrt()

    def pooled(self) -> Self:
        """Turn K members' mixtures, with the leading axes (K, n), into their even mixture."""
        parts = self.log_weights - math.log(len(self.means)), self.means, self.variances
        own = [
            p.movedim(0, 1).flatten(1, 2) for p in (*parts, self.loadings)[: 3 + bool(self.rank)]
        ]
        return type(self)(*own) if self.rank else self.diagonal(*own)

    def affine(self, shift: Tensor, scale: Tensor) -> "FactorMixture":
        """Return the mixture of shift + scale · y. Both broadcast to shape (n, d)."""
        shift, scale = shift[..., None, :], scale[..., None, :]
        parts = self.log_weights, shift + scale * self.means, self.variances * scale.square()
        if not self.rank:
            return FactorMixture.diagonal(*parts)
        return FactorMixture(*parts, self.loadings * scale[..., None, :])

    def widened(self, factor: Tensor) -> "FactorMixture":
        """Multiply each component's sd by `factor`, which broadcasts to shape (n, M)."""
        factor = factor[..., None]
        parts = self.variances * factor.square(), self.loadings * factor[..., None]
        return FactorMixture(self.log_weights, self.means, *parts)

    def blurred(self, variance: Tensor, least: Tensor) -> tuple["FactorMixture", Tensor]:
        """Add `variance` to each component's variance, and make it at least `least`: both (n, d).

        Returns:
            The mixture of y / s, and s, shape (n, d). A standardised mixture stays so.
        """
        lacking = least[..., None, :] - self.marginal_variances
        added = variance[..., None, :].maximum(lacking)
        scale = (1 + self.average(added)).sqrt()
        wider = replace(self, variances=self.variances + added)
        return wider.affine(torch.zeros_like(scale), 1 / scale), scale

    def times_covariance(self, v: Tensor) -> Tensor:
        """Return Σ v, for `v` of shape (n, M, d, m)."""
        return self.variances[..., None] * v + self.loadings.mT @ (self.loadings @ v)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log density at `y`, shape (n, m, d), as shape (n, m)."""
        if self.rank:
            return self._components(y)[0].logsumexp(-2)
        offsets = y[..., None, :] - self.means[..., None, :, :]
        each, _ = _independent(offsets, self.variances[..., None, :, :])
        return (self.log_weights[..., None, :] + each).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        """Return each target's P(Y ≤ y), in the shape of `y`, (..., n, d)."""
        return self.average(torch.special.ndtr((y[..., None, :] - self.means) / self.marginal_sds))

    def mass(self, low: Tensor, high: Tensor) -> Tensor:
        """Return each target's P(low < Y < high), shape (n, d), accurately in the tails too."""
        spreads = math.sqrt(2) * self.marginal_sds
        a, b = ((end[..., None, :] - self.means) / spreads for end in (low, high))
        side = (a + b).sign() + (a + b == 0)  # use the nearer tail, where erfc keeps its digits
        return self.average(side * ((side * a).erfc() - (side * b).erfc())) / 2

    def quantiles(self, levels: Tensor) -> Tensor:
        """Return each target's quantiles, shape (n, q, d). The components' quantiles bound them."""
        levels = levels[:, None, None]
        z = torch.special.ndtri(levels[..., None]).clamp(-9, 9)

        def solved(own: FactorMixture) -> Tensor:
            bracket = (own.means + own.marginal_sds * z).aminmax(dim=2)
            return bisect(lambda y: own.cdf(y) < levels, *bracket).movedim(0, 1)

        return torch.cat([solved(self[rows]) for rows in self.chunks(len(levels))])

    def denoise(self, r_t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return E[r_0 | r_t] for `r_t` of shape (n, m, d). a and b have shape (1,) or (n, m, 1).

        Noised, a component is N(a μ, V) with V = a² Σ + b² I. Given that component, the
        expectation is μ + a Σ V⁻¹ (r_t - a μ). Bayes' rule weighs the components.
        """
        if not self.rank:
            a, b = a[..., None], b[..., None]
            means, variances = self.means[:, None], self.variances[:, None]
            each, pull = _independent(r_t[:, :, None] - a * means, a * a * variances + b * b)
            weights = (self.log_weights[:, None] + each).softmax(-1)
            return (weights[..., None] * means.addcmul(a * variances, pull)).sum(2)
        if a.ndim > 1 and a.shape[-2] > 1:  # each point has its own time, and so its own V
            return self[:, None].denoise(r_t[:, :, None], a[..., None], b[..., None])[:, :, 0]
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
        shared = (random.normal(count, rank, 1) * own.loadings).sum(2) if rank else 0.0
        return own.means + own.variances.sqrt() * random.normal(count, d) + shared

    def chunks(self, points: int, most: int = NUMBERS) -> list[slice]:
        """Split the rows into chunks of at most `most`, small enough for `points` in each row."""
        n, components, rank, d = self.loadings.shape
        size = max(1, min(most, NUMBERS // ((points + rank) * components * d)))
        return [slice(start, start + size) for start in range(0, max(1, n), size)]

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
        """Return `log_peaks`, and C⁻¹ U D⁻¹ with C = I + U D⁻¹ Uᵀ, which maps y to its factors.

        The inverse needs no gradient: the factors minimise the distance that they enter, and
        d log |C| = tr(C⁻¹ dC).
        """
        scaled = self.loadings / self.variances[..., None, :]
        gram = scaled @ self.loadings.mT
        inverse, log_det = _inverse_plus_identity(gram.detach())
        log_det = log_det + (inverse * (gram - gram.detach())).sum((-1, -2))
        log_det = log_det + (self.variances.log() + LOG_2PI).sum(-1)
        return self.log_weights - log_det / 2, inverse @ scaled.detach()


def _independent(offsets: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return log N(offsets; 0, D) over the last axis, and D⁻¹ offsets: the fast path for k = 0."""
    pull = offsets / variances
    return (-0.5 * (variances.log() + LOG_2PI)).addcmul(offsets, pull, value=-0.5).sum(-1), pull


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
