"""Ideal denoisers: E[y_0 | y_t] in closed form, for the two kinds of target that have one.

Shapes: n rows, m points per row, d targets, M components, C classes. The scales a and b are those
of `Schedule.scales`: shape (1,) for one time, or (n, m, 1) for a time per point.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Mixture:
    """A mixture of Gaussians with diagonal covariances, for each row.

    Attributes:
        log_weights: Normalised, shape (n, M).
        means: Shape (n, M, d).
        variances: Shape (n, M, d).
    """

    log_weights: Tensor
    means: Tensor
    variances: Tensor

    def __getitem__(self, index: Any) -> "Mixture":
        return Mixture(self.log_weights[index], self.means[index], self.variances[index])

    def moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation, each of shape (n, d)."""
        weights = self.log_weights.exp()[..., None]
        mean = (weights * self.means).sum(-2)
        spread = self.variances + (self.means - mean[..., None, :]).square()
        return mean, (weights * spread).sum(-2).sqrt()

    def adjusted(self, shift: Tensor | float, spread: Tensor | float) -> "Mixture":
        """Return it with its mean multiplied by `shift`, and its sd by `spread`."""
        mean = self.moments()[0][..., None, :]
        means = shift * mean + spread * (self.means - mean)
        return Mixture(self.log_weights, means, spread * spread * self.variances)

    def log_prob(self, r: Tensor) -> Tensor:
        """Return the log density at `r`, shape (n, d), as shape (n,)."""
        distance = (r[..., None, :] - self.means).square() / self.variances
        log_density = -0.5 * (distance + (2 * math.pi * self.variances).log()).sum(-1)
        return (self.log_weights + log_density).logsumexp(-1)

    def mass(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the probability that a lone target lies between ends of shape (n, 1): (n,)."""
        means, spreads = self.means[..., 0], (2 * self.variances[..., 0]).sqrt()
        a, b = (low - means) / spreads, (high - means) / spreads
        side = (a + b).sign() + (a + b == 0)  # in the nearer tail, where erfc keeps its digits
        return (self.log_weights.exp() * side * ((side * a).erfc() - (side * b).erfc())).sum(-1) / 2

    def denoise(self, r_t: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Return E[r_0 | r_t] for `r_t` of shape (n, m, d).

        Noised, component k is N(a μ_k, V_k) with V_k = a² σ_k² + b². Given that component, the
        expectation is μ_k + a σ_k² (r_t - a μ_k) / V_k. Bayes' rule weighs the components.
        """
        a, b = a[..., None], b[..., None]
        means, variances = self.means[:, None], self.variances[:, None]
        noised = a * a * variances + b * b
        offset = r_t[:, :, None] - a * means
        pull = offset / noised
        log_weights = self.log_weights[:, None] - 0.5 * noised.log().sum(-1)
        weights = (log_weights - 0.5 * (offset * pull).sum(-1)).softmax(-1)
        return (weights[..., None] * means.addcmul(a * variances, pull)).sum(2)


def class_posterior(logits: Tensor, f: Tensor, r_t: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the logits of p(y_0 | y_t) for one-hot y_0. Their softmax is E[y_0 | y_t].

    Args:
        logits: log p(y | x), shape (n, C).
        f: The prior's probabilities, shape (n, C).
        r_t: y_t - f, shape (n, m, C).
        a: The scale of the signal.
        b: The scale of the noise.
    """
    return logits[:, None] + a * (r_t + a * f[:, None]) / (b * b)
