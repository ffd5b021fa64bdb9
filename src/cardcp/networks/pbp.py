"""Probabilistic backpropagation (Hernández-Lobato and Adams 2015), for a ReLU network.

Every weight has a mean m and a variance v. Moments pass forward through the layers, and give
Z = N(y | mean, variance + noise). Each row in turn then updates every weight:

    m += v ∂log Z/∂m,    v -= v² ((∂log Z/∂m)² - 2 ∂log Z/∂v).

The noise's precision has a Gamma posterior, matched in the same way. The prior of the weights is
not refined between passes, as it is in that paper. It is in NumPy, which is several times as fast
as torch on one row.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

SHAPE = RATE = 6.0  # of the Gamma priors on the precisions of the weights and of the noise


@dataclass(frozen=True)
class Posterior:
    """The posterior of the weights and the noise. `absorb` updates its arrays in place.

    Attributes:
        means: For each layer, shape (inputs + 1, outputs). The last row is the bias.
        variances: Of the same shapes.
        gamma: The shape and the rate for each target's noise, shape (2, d).
    """

    means: list[Array]
    variances: list[Array]
    gamma: Array

    @property
    def noise(self) -> Array:
        return self.gamma[1] / (self.gamma[0] - 1)

    def forward(self, x: Array) -> tuple[Array, Array, list[Any]]:
        """Return the outputs' means and variances, and for each layer what `absorb` needs."""
        mean, variance, kept = x, np.zeros_like(x), []
        for depth, (m, v) in enumerate(zip(self.means, self.variances, strict=True)):
            slopes = None
            if depth:
                mean, variance, slopes = _relu(mean, variance)
            mean, variance = _with_bias(mean, 1.0), _with_bias(variance, 0.0)
            kept.append((mean, variance, slopes))
            variance = (variance @ (m * m) + (variance + mean * mean) @ v) / len(m)
            mean = mean @ m / math.sqrt(len(m))
        return mean, variance, kept

    def absorb(self, x: Array, y: Array) -> None:
        """Update the posterior with one row: `x` of shape (p,), and `y` of shape (d,)."""
        mean, variance, kept = self.forward(x)
        total = variance + self.noise
        by_mean = (y - mean) / total  # the derivatives of log Z
        by_variance = (by_mean * by_mean - 1 / total) / 2
        self._absorb_noise((y - mean) ** 2, variance)
        layers = zip(self.means, self.variances, kept, strict=True)
        for m, v, (z, spread, slopes) in reversed(list(layers)):
            a, b = by_mean / math.sqrt(len(m)), by_variance / len(m)
            by_m = np.outer(z, a) + np.outer(2 * spread, b) * m
            by_v = np.outer(spread + z * z, b)
            if slopes is not None:
                by_z, by_spread = (m @ a + 2 * z * (v @ b))[:-1], ((m * m + v) @ b)[:-1]
                by_mean = by_z * slopes[0] + by_spread * slopes[1]
                by_variance = by_z * slopes[2] + by_spread * slopes[3]
            narrowed = v - v * v * (by_m * by_m - 2 * by_v)
            sound = narrowed > 1e-100  # the approximation can fail, and that weight then stays
            np.add(m, v * by_m, out=m, where=sound)
            np.copyto(v, narrowed, where=sound)

    def _absorb_noise(self, squared: Array, variance: Array) -> None:
        shape, rate = self.gamma
        totals = variance + rate / (shape + np.array([[-1], [0], [1]]))
        first, second = np.exp(np.diff(-(squared / totals + np.log(totals)) / 2, axis=0))
        new_shape = 1 / (second / first * (shape + 1) / shape - 1)
        new_rate = rate / (second * (shape + 1) - first * shape)
        np.copyto(self.gamma, [new_shape, new_rate], where=(new_shape > 1) & (new_rate > 0))


def _relu(mean: Array, variance: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """Return a rectified Gaussian's mean and variance, and the derivatives of both by each input.

    Those are in the order: both by the mean, then both by the variance.
    """
    sd = np.sqrt(variance)
    mass, density = ndtr(mean / sd), np.exp(-mean * mean / (2 * variance)) / math.sqrt(2 * math.pi)
    first = mean * mass + sd * density
    spread = np.maximum(mean * first + variance * mass - first * first, 0)
    slopes = mass, 2 * first * (1 - mass), density / (2 * sd), mass - first * density / sd
    return first, spread, slopes


def _with_bias(values: Array, last: float) -> Array:
    return np.concatenate([values, np.full((*values.shape[:-1], 1), last)], -1)
