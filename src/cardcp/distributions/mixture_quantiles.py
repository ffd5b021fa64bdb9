"""The distribution of one target whose denoiser is a Gaussian mixture's, with no ODE to solve.

The ODE's map from noise to y is then T(z) = F⁻¹(Φ(z)), with F the mixture's distribution function.
Shapes: n rows, M components, m points per row.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from torch import Tensor

from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.quantiles import REACH, QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline

TOLERANCE = 1e-6  # of the last step. After a Newton step, the error is about its square
MOST_STEPS = 100
NODES = 32  # of the midpoint rule in each component, which stays accurate if y is clamped

Array = NDArray[np.float64]


class MixtureQuantiles(QuantileFunction):
    """A `QuantileFunction` whose `curve` is a standardised mixture. All is computed on demand.

    Quantiles, the density and the CDF are exact within |z| ≤ `REACH`, and have the heavier tails of
    a `QuantileFunction` beyond. Draws and the histogram interpolate between exact quantiles.
    """

    curve: FactorMixture

    @cached_property
    def spline(self) -> MonotoneSpline:
        knots = trace(lambda rows, z: _transport(self._components[rows], z), len(self.keys))
        return MonotoneSpline(*knots)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        weights, means, sds = self._components[..., None].unbind(1)
        nodes = torch.linspace(-5, 5, NODES, dtype=torch.float64)
        r = means.addcmul(sds, nodes).flatten(1).clamp(*self._ends.split(1, 1))
        values = function(self.centre.addcmul(self.scale, r)[..., None]).view(len(r), -1, NODES)
        return (values * (-nodes * nodes / 2).softmax(0) * weights).sum((1, 2))[:, None]

    def clamped_mean(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the mean of y clamped to bounds that may be infinite, shape (n, 1)."""
        weights, means, sds = self._components.unbind(1)
        means, sds = self.centre + self.scale * means, self.scale * sds
        u = (torch.stack([means - low, means - high]) / sds).abs().clamp(max=25)
        excess = (-u * u / 2).exp() / math.sqrt(2 * math.pi) - u * (u / math.sqrt(2)).erfc() / 2
        return (weights * (means.clamp(low, high) + sds * (excess[0] - excess[1]))).sum(1, True)

    @cached_property
    def _components(self) -> Tensor:
        """The weights, means and sds, shape (n, 3, M)."""
        own = self.curve
        parts = own.log_weights.softmax(1), own.means[..., 0], own.variances[..., 0].sqrt()
        return torch.stack(parts, 1)

    @cached_property
    def _ends(self) -> Tensor:
        reach = torch.tensor([-REACH, REACH], dtype=torch.float64)
        return _transport(self._components, reach.expand(len(self.keys), 2))

    def _map(self, z: Tensor) -> Tensor:
        inside = z.clamp(-REACH, REACH)
        r = _transport(self._components, inside)
        return r if inside.equal(z) else r + (z - inside) * self._invert(r)[1]

    def _invert(self, r: Tensor) -> tuple[Tensor, Tensor]:
        inside = r.clamp(*self._ends.split(1, 1))
        parts = (part.numpy() for part in (inside, *self._components[:, None].unbind(2)))
        z, slope = map(torch.from_numpy, _noise(*parts))
        return z + (r - inside) / slope, slope


def _transport(components: Tensor, z: Tensor) -> Tensor:
    """Return T(z), shape (n, m), by Newton's method on Φ⁻¹(F(r)) = z, which is nearly linear.

    The components' own quantiles bracket the root. A step that would leave the bracket, or that
    fails to shrink, is replaced by bisection. Each point stops by itself, whatever its batch.

    It is in NumPy, because torch takes twice as long for a few rows. `FactorMixture.quantiles`
    is the slower way in torch, with a fixed number of steps.
    """
    weights, means, sds = components.numpy().repeat(z.shape[1], 0).swapaxes(0, 1)
    wanted = z.numpy().ravel()
    own = means + sds * wanted[:, None]
    low, high = own.min(1), own.max(1)
    r, last = wanted.clip(low, high), high - low
    found, active = np.empty_like(r), np.arange(len(r))
    for _ in range(MOST_STEPS):
        with np.errstate(all="ignore"):  # a step that is not finite is not safe
            reached, slope = _noise(r, weights, means, sds)
            short, newton = reached < wanted, r + (wanted - reached) * slope
        low, high = np.where(short, r, low), np.where(short, high, r)
        safe = (newton >= low) & (newton <= high) & (abs(newton - r) <= 0.9 * last)
        new = np.where(safe, newton, (low + high) / 2)
        found[active], r, last = new, new, abs(new - r)
        if not (going := last > TOLERANCE).any():
            break
        if not going.all():
            state = active, r, last, low, high, wanted, weights, means, sds
            active, r, last, low, high, wanted, weights, means, sds = (v[going] for v in state)
    return torch.from_numpy(found).view(z.shape)


def _noise(r: Array, weights: Array, means: Array, sds: Array) -> tuple[Array, Array]:
    """Return z = Φ⁻¹(F(r)), and dr/dz."""
    u = (r[..., None] - means) / sds
    z = ndtri(np.vecdot(ndtr(u), weights))
    return z, np.exp(-z * z / 2) / np.vecdot(np.exp(-np.minimum(u * u / 2, 500)), weights / sds)
