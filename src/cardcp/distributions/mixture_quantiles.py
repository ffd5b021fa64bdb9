"""The distribution of one target whose denoiser is a Gaussian mixture's, with no ODE to solve.

The ODE's map from noise to y is then T(z) = F⁻¹(Φ(z)), with F the mixture's distribution function.
Shapes: n rows, M components, m points per row.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from cardcp.distributions.factors import FactorMixture
from cardcp.distributions.quantiles import REACH, QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline

TOLERANCE = 1e-6  # of the last step. After a Newton step, the error is about its square
MOST_STEPS = 100
NODES = 32  # of the midpoint rule in each component, which stays accurate if y is clamped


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
        z, rate = _noise(inside[..., None], _terms(self._components)[:, :, None])
        return z[..., 0] + (r - inside) * rate[..., 0], 1 / rate[..., 0]


def _transport(components: Tensor, z: Tensor) -> Tensor:
    """Return T(z), shape (n, m), by Newton's method on Φ⁻¹(F(r)) = z, which is nearly linear.

    The components' own quantiles bracket the root. A step that would leave the bracket, or that
    fails to shrink, is replaced by bisection. Each point stops by itself, whatever its batch.
    """
    found = z.new_empty(z.numel(), 1)
    with torch.inference_mode():  # which makes each of the many small calls cheaper
        each = components[:, None, 1].addcmul(components[:, None, 2], z[..., None])
        low, high = each.flatten(0, 1).aminmax(dim=1, keepdim=True)
        terms, wanted = _terms(components).repeat_interleave(z.shape[1], 1), z.reshape(-1, 1)
        r, last, active = wanted.clamp(low, high), high - low, torch.arange(len(found))
        for left in reversed(range(MOST_STEPS)):
            reached, rate = _noise(r, terms)
            short, step = reached < wanted, (wanted - reached) / rate
            low, high, newton = r.where(short, low), high.where(short, r), r + step
            safe = (newton.clamp(low, high) == newton) & (step.abs() <= 0.9 * last)
            new = newton.where(safe, low.lerp(high, 0.5))
            r, last = new, (new - r).abs()
            if (going := last > TOLERANCE).all() and left:
                continue
            found[active], kept = r, going.nonzero()[:, 0]
            if not len(kept):
                break
            state, terms = (active, r, last, low, high, wanted), terms.index_select(1, kept)
            active, r, last, low, high, wanted = (v.index_select(0, kept) for v in state)
    return found.view(z.shape)


def _terms(components: Tensor) -> Tensor:
    """Return each component's μ / √2σ, 1 / √2σ, w / 2 and w / σ, shape (4, n, M)."""
    weights, means, sds = components.unbind(1)
    scales = math.sqrt(0.5) / sds
    return torch.stack([means * scales, scales, weights / 2, weights / sds])


def _noise(r: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """Return z = Φ⁻¹(F(r)) and dz/dr, in the shape of `r`, whose last axis has length one."""
    offsets, scales, halves, peaks = terms.unbind()
    u = offsets.addcmul(scales, r, value=-1)
    z = torch.special.ndtri((u.erfc() * halves).sum(-1, True))
    exponents = (z * z / 2).addcmul(u, u, value=-1).clamp(min=-500)
    return z, (exponents.exp() * peaks).sum(-1, True)
