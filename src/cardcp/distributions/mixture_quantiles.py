"""One target whose denoiser is that of a Gaussian mixture, so that the ODE need not be solved.

The ODE's map from noise to y is then T(z) = F⁻¹(Φ(z)), with F the mixture's distribution function.
Shapes: n rows, M components, m points per row.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cardcp.distributions.quantiles import REACH, QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline

TOLERANCE = 1e-6  # of the last step. After one of Newton's, the error is about its square
MOST_STEPS = 100
NODES = 32  # of the midpoint rule in each component, which a kink at a bound hardly disturbs


class MixtureQuantiles(QuantileFunction):
    """Nothing is computed until it is asked for.

    Quantiles, the density and the CDF are exact within |z| ≤ `REACH`, and have the tails of a
    `QuantileFunction` beyond. Draws and the histogram interpolate between exact quantiles.
    """

    def __init__(
        self, components: Tensor, centre: Tensor, scale: Tensor, keys: Tensor, n_samples: int
    ) -> None:
        """Take the weights, means and sds of a standardised mixture, shape (n, 3, M)."""
        self.components, self.centre, self.scale = components, centre, scale
        self.keys, self.n_samples = keys, n_samples

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*((p.components, p.centre, p.scale, p.keys) for p in parts), strict=True)
        components, centre, scale, keys = map(torch.cat, columns)
        return cls(components, centre, scale, keys, parts[0].n_samples)

    @cached_property
    def spline(self) -> MonotoneSpline:  # type: ignore[override]
        knots = trace(lambda rows, z: transport(self.components[rows], z), len(self.keys))
        return MonotoneSpline(*knots)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        weights, means, sds = self.components[..., None].unbind(1)
        nodes = torch.linspace(-5, 5, NODES, dtype=torch.float64)
        r = means.addcmul(sds, nodes).flatten(1).clamp(*self._ends.split(1, 1))
        values = function(self.centre.addcmul(self.scale, r)[..., None]).view(len(r), -1, NODES)
        return (values * (-nodes * nodes / 2).softmax(0) * weights).sum((1, 2))[:, None]

    def __getitem__(self, rows: Tensor | slice) -> "MixtureQuantiles":
        parts = self.components[rows], self.centre[rows], self.scale[rows], self.keys[rows]
        return MixtureQuantiles(*parts, self.n_samples)

    @cached_property
    def _ends(self) -> Tensor:
        reach = torch.tensor([-REACH, REACH], dtype=torch.float64)
        return transport(self.components, reach.expand(len(self.keys), 2))

    def _map(self, z: Tensor) -> Tensor:
        inside = z.clamp(-REACH, REACH)
        r = transport(self.components, inside)
        return r if inside.equal(z) else r + (z - inside) * self._invert(r)[1]

    def _invert(self, r: Tensor) -> tuple[Tensor, Tensor]:
        inside = r.clamp(*self._ends.split(1, 1))
        weights, means, sds = self.components[:, None].unbind(2)
        z, slope = _noise(inside, weights, means, 1 / (math.sqrt(2) * sds))
        return z + (r - inside) / slope, slope


def transport(components: Tensor, z: Tensor) -> Tensor:
    """Return T(z), shape (n, m), by Newton's method on Φ⁻¹(F(r)) = z, which is nearly linear.

    The components' own quantiles bracket the root. A step that would leave the bracket, or that
    fails to shrink, is replaced by bisection. Each point stops by itself, whatever its batch.
    """
    weights, means, sds = components.repeat_interleave(z.shape[1], 0).unbind(1)
    wanted, sharpness = z.flatten(), 1 / (math.sqrt(2) * sds)
    low, high = means.addcmul(sds, wanted[:, None]).aminmax(dim=1)
    r, last = wanted.clamp(low, high), high - low
    found, active = torch.empty_like(r), torch.arange(len(r))
    for _ in range(MOST_STEPS):
        reached, slope = _noise(r, weights, means, sharpness)
        short, step = reached < wanted, (wanted - reached) * slope
        low, high, newton = r.where(short, low), high.where(short, r), r + step
        safe = (newton >= low) & (newton <= high) & (step.abs() <= 0.9 * last)
        new = newton.where(safe, low.lerp(high, 0.5))
        found[active], r, last = new, new, (new - r).abs()
        going = (last > TOLERANCE).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(r):
            state = active, r, last, low, high, wanted, weights, means, sharpness
            active, r, last, low, high, wanted, weights, means, sharpness = (
                each.index_select(0, going) for each in state
            )
    return found.view(z.shape)


def _noise(r: Tensor, weights: Tensor, means: Tensor, sharpness: Tensor) -> tuple[Tensor, Tensor]:
    """Return z = Φ⁻¹(F(r)) and dr/dz, where the `sharpness` is 1 / (σ √2)."""
    u = (r[..., None] - means).mul_(sharpness).clamp_(-25, 25)  # exp is slow where it underflows
    half = (u.erf().mul_(weights).sum(-1)).clamp_(-1, 1).erfinv_()
    density = u.square_().neg_().exp_().mul_(weights).mul_(sharpness).sum(-1)
    return math.sqrt(2) * half, (-half * half).exp_() / (math.sqrt(2) * density)
