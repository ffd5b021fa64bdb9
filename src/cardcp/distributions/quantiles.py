"""The whole distribution of one target, from a few dozen solves of the ODE per row.

For one target the ODE is a rising map T from noise z to y. So T(Φ⁻¹(p)) is the p-quantile, T of
normal noise is a draw, and the density at y = T(z) is φ(z) / T'(z). We solve the ODE at some
knots z and join the results by a spline. Between two modes T jumps, and a coarse spline would
smear mass over the gap, so knots are added wherever the slope changes fast.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.nn.functional import pad

from cardcp.distributions.spline import MonotoneSpline, lengthen
from cardcp.randomness import RowRandom
from cardcp.rowwise import Rowwise

KNOTS = 25
REACH = 4.5  # the knots span z from -REACH to REACH
TAIL = 3.0  # beyond them T grows as sinh(TAIL z), so that outliers have a positive density
ROUNDS = 3
PARTS = 4  # each round cuts every rough piece into this many
ROUGH = 0.5  # a piece is rough if its log slope differs from a neighbour's by more than this
LIGHT = 2e-3  # pieces with less mass are left alone
CELLS = 8  # of the histogram, in each piece
NODES, WEIGHTS = map(torch.from_numpy, leggauss(4))

Transport = Callable[[Tensor, Tensor], Tensor]
"""Takes m row numbers and z of shape (m, k), and returns T(z) for those rows."""


def trace(transport: Transport, n: int) -> tuple[Tensor, Tensor]:
    """Return knots z and T(z), each of shape (n, K), for a map whose values are of order one."""
    z = torch.linspace(-REACH, REACH, KNOTS, dtype=torch.float64).repeat(n, 1)
    y = _rising(transport(torch.arange(n), z))
    fractions = torch.arange(1, PARTS, dtype=torch.float64) / PARTS
    for _ in range(ROUNDS):
        rough = _rough_pieces(z, y)
        rows, pieces = rough.nonzero(as_tuple=True)
        if not len(rows):
            break
        # Rows have different numbers of new knots, so the spare places continue the straight tail.
        known = z.shape[1]
        z, y = lengthen(z, y, known + int(rough.sum(1).max()) * (PARTS - 1))
        places = known + (rough.cumsum(1)[rows, pieces, None] - 1) * (PARTS - 1)
        new = rows[:, None], places + torch.arange(PARTS - 1)
        z[new] = z[rows, pieces, None].lerp(z[rows, pieces + 1, None], fractions)
        y[new] = transport(rows, z[new])
        z, order = z.sort(1)
        y = _rising(y.gather(1, order))
    return z, y


def _rough_pieces(z: Tensor, y: Tensor) -> Tensor:
    kinks = (y.diff() / z.diff()).log().diff().abs() > ROUGH
    heavy = torch.special.ndtr(z).diff() > LIGHT
    return (pad(kinks, (1, 0)) | pad(kinks, (0, 1))) & heavy


def _rising(y: Tensor) -> Tensor:
    """Make each row strictly increasing, which the solver's error may have spoiled."""
    steps = y.sort(1).values.diff().clamp(min=1e-8)
    return y.amin(1, keepdim=True) + pad(steps.cumsum(1), (1, 0))


@dataclass(frozen=True)
class QuantileFunction(Rowwise):
    """The `Distribution` of y = centre + scale · T(z), for standard normal z.

    Attributes:
        curve: T, as a `MonotoneSpline`.
        centre: Shape (n, 1), as is `scale`.
        keys: The seed of each row's draws, shape (n,).
    """

    curve: Any
    centre: Tensor
    scale: Tensor
    keys: Tensor
    n_samples: int

    @property
    def spline(self) -> MonotoneSpline:
        return self.curve

    @cached_property
    def mean(self) -> Tensor:
        return self.expectation(lambda y: y)

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """By Gauss-Legendre quadrature within each piece of the spline, so jumps do no harm."""
        width = self.spline.z.diff()[..., None]
        z = (self.spline.z[:, :-1, None] + width * (NODES + 1) / 2).flatten(1)
        mass = (width * WEIGHTS).flatten(1) * (-z * z / 2).exp() * (z < REACH)
        y = self._at(z.clamp(max=REACH))  # at spare knots it could overflow, and 0 · ∞ is NaN
        return (mass[..., None] * function(y[..., None])).sum(1) / mass.sum(1, True)

    @cached_property
    def draws(self) -> Tensor:
        return self._at(RowRandom(self.keys, "draws").normal(self.n_samples))[..., None]

    @cached_property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """Each piece is cut into cells. Spare knots on the right tail give cells of no width."""
        knots = self.spline.z.clamp(max=REACH)
        inner = knots[:, :-1, None] + knots.diff()[..., None] * torch.arange(CELLS) / CELLS
        z = torch.cat([inner.flatten(1), knots[:, -1:]], 1)
        edges = self._at(z).cummax(1).values
        return edges, (torch.special.ndtr(z).diff() / edges.diff()).nan_to_num(0.0, posinf=0.0)

    def quantiles(self, levels: Tensor) -> Tensor:
        z = _stretched(torch.special.ndtri(levels.double()))[None]
        return (self.centre + self.scale * self._map(z))[..., None]

    def cdf(self, y: Tensor) -> Tensor:
        """Return P(Y ≤ y), in the shape of `y`, (n, 1)."""
        return torch.special.ndtr(self._noise(y)[0])

    def log_prob(self, y: Tensor) -> Tensor:
        z, slope = self._noise(y)
        return (-z * z / 2 - (slope * self.scale * math.sqrt(2 * math.pi)).log())[:, 0]

    def _noise(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the z that leads to y, and T'(z)."""
        z, slope = self._invert((y - self.centre) / self.scale)
        beyond = TAIL * (z - z.clamp(-REACH, REACH))
        return z.clamp(-REACH, REACH) + beyond.asinh() / TAIL, slope * beyond.asinh().cosh()

    def _at(self, z: Tensor) -> Tensor:
        return self.centre + self.scale * self.spline(_stretched(z))

    def _map(self, z: Tensor) -> Tensor:
        """Return T(z), shape (n, q), continued straight beyond the reach. z has shape (1, q)."""
        return self.spline(z.expand(len(self.keys), -1))

    def _invert(self, r: Tensor) -> tuple[Tensor, Tensor]:
        """Undo `_map`, and give its slope too."""
        return self.spline.invert(r)


def _stretched(z: Tensor) -> Tensor:
    inside = z.clamp(-REACH, REACH)
    return inside + (TAIL * (z - inside)).sinh() / TAIL
