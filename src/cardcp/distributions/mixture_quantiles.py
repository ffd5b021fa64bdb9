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
from cardcp.tracing import chunks, is_traced, together

BRACKET = 0.0015  # the search narrows the root to this width, and Newton's method goes on
FANS, FEW = (8, 3), 4  # each round cuts a bracket into 8 parts for up to FEW levels, else into 3
NEWTON_STEPS = 2  # an exported graph is in float32, and takes only one
SINGLE = 3.0  # the |z| up to which the search needs only single precision
SLACK = 1.01  # the greatest sd of a standardised mixture
POINTS = 1024  # quantiles that are solved at once, so that work stays in cache
NODES = 32  # of the midpoint rule in each component, which stays accurate if y is clamped


class MixtureQuantiles(QuantileFunction):
    """A `QuantileFunction` whose `curve` is a standardised mixture. All is computed on demand.

    Quantiles, the density and the CDF are exact within |z| ≤ `REACH`, and have the heavier tails of
    a `QuantileFunction` beyond. Draws and the histogram interpolate between exact quantiles.
    """

    curve: FactorMixture

    @cached_property
    def spline(self) -> MonotoneSpline:
        def transport(rows: Tensor, z: Tensor) -> Tensor:
            return _transport([part[:, rows] for part in self._components], z, REACH)

        return MonotoneSpline(*trace(transport, len(self.keys)))

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        weights, means, sds = (part[:, None] for part in self._components)
        nodes = torch.linspace(-5, 5, NODES, dtype=means.dtype)[:, None]
        r = means.addcmul(sds, nodes).clamp(*self._ends.T)
        y = self.centre[:, 0].addcmul(self.scale[:, 0], r).flatten(0, 1)
        values = function(y.T[..., None])[..., 0].T.unflatten(0, (-1, NODES))
        return ((values * (-nodes * nodes / 2).softmax(0)).sum(1, True) * weights).sum(0).T

    def broken_mean(self, line: Callable[[Tensor], Tensor], kinks: Tensor, turns: Tensor) -> Tensor:
        """Return E[line(y)], shape (n, 1), if `line`'s slope changes only by `turns` at `kinks`."""
        weights, means, sds = self._components
        means, sds = self.centre.T.addcmul(self.scale.T, means), math.sqrt(2) * self.scale.T * sds
        found = line(means)
        if len(kinks):
            u = ((means - kinks.to(means)[:, None, None]) / sds).abs().clamp(max=8)
            excess = 1 / math.sqrt(math.pi) / (u * u).exp() - u * u.erfc()
            found = found + sds * (turns.to(means)[:, None, None] / 2 * excess).sum(0)
        return (weights * found).sum(0)[:, None]

    @cached_property
    def _components(self) -> list[Tensor]:
        """The weights, means and sds, each (M, n). Work is quickest with the rows last."""
        own = self.curve
        parts = own.log_weights.softmax(1), own.means[..., 0], own.variances[..., 0].sqrt()
        return [part.T.contiguous() for part in parts]

    @cached_property
    def _ends(self) -> Tensor:
        return _transport(self._components, torch.tensor([[-REACH, REACH]]).double(), REACH)

    def _map(self, z: Tensor) -> Tensor:
        if (reach := z.abs().max().item()) <= REACH:
            return _transport(self._components, z, reach)
        r = _transport(self._components, inside := z.clamp(-REACH, REACH), REACH)
        return r + (z - inside) * self._invert(r)[1]

    def _invert(self, r: Tensor) -> tuple[Tensor, Tensor]:
        inside = r.clamp(*self._ends.split(1, 1))
        weights, means, sds = (part[..., None] for part in self._components)
        u = (inside - means) / sds
        z = torch.special.ndtri((weights * torch.special.ndtr(u)).sum(0))
        slope = (-z * z / 2).exp() / (weights / sds * (-u * u / 2).clamp(min=-500).exp()).sum(0)
        return z + (r - inside) / slope, slope


def _transport(components: list[Tensor], z: Tensor, reach: float) -> Tensor:
    """Return T(z), shape (n, m), for z of that shape or (1, m), which lies within ±`reach`."""
    weights, means, sds = components
    a, size = math.sqrt(0.5) / sds, POINTS // z.shape[1]
    parts = [chunks(each[:, None, None], size, -1) for each in (weights, a, -a * means)]
    zs = chunks(z.T, size, -1) if len(z) > 1 else [z.T] * len(parts[0])
    return together([_solved(reach, *each) for each in zip(*parts, zs, strict=True)], 1).T


def _solved(reach: float, weights: Tensor, a: Tensor, b: Tensor, z: Tensor) -> Tensor:
    """Solve Σ w erf(a r + b) = erf(z / √2) for r, (m, n), given parts of shape (M, 1, 1, n).

    A search brackets the root, and Newton's method refines it. Every row takes the same number of
    steps, so no result depends on its batch, and the loop can be exported.
    """
    wanted, slopes = (z / math.sqrt(2)).erf(), weights * a * (2 / math.sqrt(math.pi))
    rough = (each.float() if reach < SINGLE else each for each in (weights, a, b))
    start, width = _bracket(reach, wanted, *rough)
    r = start.to(a) + (width := width.to(a)) / 2
    low, high, wanted = r - width, r + width, wanted.to(a)  # with room for the search's rounding
    for _ in range(1 if is_traced() else NEWTON_STEPS):
        u = b.addcmul(a, r)
        slope = (slopes / (u * u).clamp_(max=80).exp_()).sum(0)
        r = r.addcdiv(wanted - u.erf_().mul_(weights).sum(0), slope).clamp(low, high)
    return r[0]


def _bracket(
    reach: float, wanted: Tensor, weights: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the start and width of a bracket of the root, narrowed from Cantelli's inequality."""
    most, fan = math.sqrt(2 / math.erfc(reach / math.sqrt(2)) - 1), FANS[len(wanted) > FEW]
    odds = ((1 + wanted) / (1 - wanted)).sqrt()
    low, width, wanted = (e.to(a) for e in (-SLACK / odds, SLACK * (odds + 1 / odds), wanted))
    steps = torch.arange(1, fan)[:, None, None] * width
    for _ in range(math.ceil(math.log(SLACK * (most + 1 / most) / BRACKET, fan))):
        tried = low + (steps := steps / fan)
        found = b.addcmul(a, tried).erf_().mul_(weights).sum(0)
        low = tried.where(found < wanted, low).amax(0, True)
    return low, steps[0]
