"""Converting between a target's own units and the network's, where it is roughly normal."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.distributions.draws import Draws
from cardcp.distributions.mixture_quantiles import MixtureQuantiles
from cardcp.distributions.warp import BUMP, Warp
from cardcp.prediction import Distribution
from cardcp.rowwise import Rowwise

FARTHEST = 50.0  # keeps sinh finite
# `robust_mean` starts to fall back when the tails beyond the training targets move the mean by the
# first of these shares of the mean absolute deviation, and falls back fully at the second.
TAIL_SHARES = 0.1, 0.25
LEAST_MASS = 1e-7  # of a single value; below it a difference of two cdfs is noise
SLIVER = 1e-14  # the relative width of an atom's cell in the histogram


class Base(Distribution, Protocol):
    """A `Distribution` in the network's units."""

    def expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mean of a function of each target, (n, any, d) to the same, shape (n, d)."""


@dataclass(frozen=True)
class Units:
    """z = (w(y - centre) - mean) / scale for each of d targets. Tensors have shape (d,).

    Attributes:
        knee: w(v) = asinh(v / knee), which is straight near 0 and logarithmic beyond the knee.
            Where this is 0, w(v) = v.
        low: The least value that a prediction may take, or -∞.
        high: The greatest, or ∞.
        lowest: About the least training target that is no outlier, or -∞ if that is not known.
        highest: About the greatest, or ∞.
        whole: Whether y is the nearest whole number to what z decodes to.
        atoms: Values that many rows share, shape (A, d), padded with ∞ where a target has fewer.
        soft: Whether `low` and `high` are never reached, shape (2, d).
        declared: Whether the user gave `low` and `high`, shape (2, d).
        warp: In the diffusion's units, a further map that is applied to z. See `warped`.
    """

    centre: Tensor
    knee: Tensor
    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    lowest: Tensor
    highest: Tensor
    whole: bool = False
    atoms: Tensor = field(default_factory=lambda: torch.empty(0, 1, dtype=torch.float64))
    soft: Tensor = field(default_factory=lambda: torch.zeros(2, 1, dtype=torch.bool))
    declared: Tensor = field(default_factory=lambda: torch.zeros(2, 1, dtype=torch.bool))
    warp: Warp | None = None

    @classmethod
    def identity(cls, d: int) -> Self:
        values = [0, 0, 0, 1, -math.inf, math.inf, -math.inf, math.inf]
        return cls(*torch.tensor(values, dtype=torch.float64)[:, None].expand(-1, d))

    @cached_property
    def compressed(self) -> bool:
        """Whether any target has a knee."""
        return bool(self.knee.any())

    @cached_property
    def reached(self) -> tuple[bool, bool]:
        """For one target: whether training targets lay on the lower bound, and on the upper."""
        seen = (self.bounds == torch.stack([self.lowest, self.highest])) & self.bounds.isfinite()
        low, high = (seen & ~self.soft)[:, 0].tolist()
        return low, high

    @cached_property
    def bounds(self) -> Tensor:
        return torch.stack([self.low, self.high])

    @cached_property
    def kinks(self) -> tuple[Tensor, Tensor] | None:
        """For one target: where `bounded` changes slope, and by how much. None if it curves."""
        if self.compressed or (self.warp and self.soft.any()):
            return None
        gaps = self.warp.gaps[..., 0] if self.warp else torch.empty(2, 0)
        rising = torch.cat([self.encode(self.low, 0.0), gaps[1]])
        falling = torch.cat([self.encode(self.high, 1.0), gaps[0]])
        same = (rising[:, None] - falling).abs() < 1e-12  # an atom on a bound
        own = [e[e.isfinite() & ~same.any(1 - k)] for k, e in enumerate((rising, falling))]
        turns = [side * self.scale.expand_as(e) for side, e in zip((1, -1), own, strict=True)]
        return torch.cat(own), torch.cat(turns)

    @cached_property
    def plain(self) -> "Units":
        """Without the warp."""
        return replace(self, warp=None) if self.warp else self

    @property
    def has_atoms(self) -> bool:
        """Whether the warp gives the atoms gaps, so that each has a probability."""
        return bool(self.warp and len(self.atoms))

    def warped(self, error_scale: Tensor) -> "Units":
        """Return the diffusion's units, in which each atom is a gap as wide as f_φ's error."""
        if not len(self.atoms) and not self.soft.any():
            return self
        # A whole number is rounded afterwards, which must not take it to the bound.
        within = torch.stack([self.low.floor() + 0.5, self.high.ceil() - 0.5])
        ends = self.encode(within if self.whole else self.bounds).where(
            self.soft, torch.tensor([[-math.inf], [math.inf]])
        )
        inner = (self.low < self.atoms) & (self.atoms < self.high)
        lowered = ((self.atoms == self.low) + inner / 2).sum(0)
        width = error_scale.detach().cpu().double()
        return replace(self, warp=Warp(ends, self.encode(self.atoms), lowered, width))

    def usual(self, y: Tensor) -> Tensor:
        """Clamp outliers to the usual range of the training targets."""
        return y.clamp(self.lowest, self.highest)

    def encode(self, y: Tensor, share: Tensor | float = 0.5) -> Tensor:
        """Return z. An atom is placed at this `share` of the width of its gap."""
        v = y - self.centre
        w = (v / self.knee).asinh().where(self.knee > 0, v) if self.compressed else v
        z = (w - self.mean) / self.scale
        if not self.warp:
            return z
        passed = sum(((y > a) + share * (y == a).double() for a in self.atoms), torch.zeros_like(z))
        return self.warp.forward(z, passed)

    def decode(self, z: Tensor) -> Tensor:
        """Undo `encode`."""
        w = self.mean + self.scale * (self.warp.inverse(z) if self.warp else z)
        if self.compressed:
            w = (self.knee * w.clamp(-FARTHEST, FARTHEST).sinh()).where(self.knee > 0, w)
        y = self.centre + w
        for atom, start, end in zip(self.atoms, *self.warp.gaps, strict=True) if self.warp else ():
            y = atom.where((start <= z) & (z <= end), y)
        return y

    def spread(self, z: Tensor, generator: torch.Generator) -> Tensor:
        """Warp training targets from the `plain` units. An atom's rows get noise within its gap."""
        if not self.warp:
            return z
        given, plain = z.cpu(), self.plain
        y = plain.decode(self.warp.learnable(given.double()))
        for atom in self.atoms:  # restore the exact values, which single precision rounded
            y = atom.where(given == plain.encode(atom).to(given), y)
        noise = torch.randn(y.shape, generator=generator).clamp(-3.9, 3.9)
        return self.encode(y, 0.5 + BUMP * noise).to(z)

    def bounded(self, z: Tensor) -> Tensor:
        """Decode, and keep within the bounds."""
        return self.decode(z).clamp(self.low, self.high)

    def rounded(self, y: Tensor) -> Tensor:
        return y.round() + 0.0 if self.whole else y  # the sum turns -0 into 0

    def slope(self, y: Tensor) -> Tensor:
        """Return dy/dz. At an atom, return its bump's peak density divided by its probability."""
        slope = self.scale * self.knee.hypot(y - self.centre).where(self.knee > 0, 1.0)
        if not self.warp:
            return slope
        slope = slope * self.warp.slope(self.plain.encode(y))
        return slope.where(~self.is_atom(y), 1 / (BUMP * self.warp.width * math.sqrt(2 * math.pi)))

    def is_atom(self, y: Tensor) -> Tensor:
        return (y[..., None, :] == self.atoms).any(-2)


@dataclass(frozen=True)
class Decoded(Rowwise):
    """The `Distribution` of y, given that of z. Mass beyond a bound lies on it.

    Densities ignore the bounds, so that a y which breaks one is unlikely, but not impossible.
    """

    base: Base
    units: Units

    @cached_property
    def unrounded(self) -> "Decoded":
        return Decoded(self.base, replace(self.units, whole=False))

    @cached_property
    def mean(self) -> Tensor:
        base, units = self.base, self.units
        if isinstance(base, MixtureQuantiles) and units.kinks:
            return base.broken_mean(units.bounded, *units.kinks).clamp(units.low, units.high)
        return base.expectation(units.bounded)

    def robust_mean(self, fallback: Tensor | None = None) -> Tensor:
        """Return the mean, except where it rests on tails that no training row supports.

        Under a logarithmic transform, a component that is a little too wide multiplies the mean
        by any factor. Such rows take the `fallback`, or else the mean with those tails cut off.
        A row's central 80% is never cut, so that it may extrapolate.
        """
        units = self.units
        if not units.compressed:
            return self.mean
        ends = self.base.quantiles(torch.tensor([0.1, 0.9], dtype=torch.float64))
        low = ends[:, 0].minimum(units.encode(units.lowest))
        high = ends[:, 1].maximum(units.encode(units.highest))

        def cut(z: Tensor) -> Tensor:
            return units.bounded(z.clamp(low[:, None], high[:, None]))

        mean = self.base.expectation(cut)
        deviation = self.base.expectation(lambda z: (cut(z) - mean[:, None]).abs())
        share, (least, most) = ((self.mean - mean).abs() / deviation).nan_to_num(), TAIL_SHARES
        weight = ((share - least) / (most - least)).clamp(0, 1) * (units.knee > 0)
        return self.mean.lerp(mean if fallback is None else fallback, weight)

    @cached_property
    def draws(self) -> Tensor:
        return self.units.rounded(self.units.bounded(self.base.draws))

    @cached_property
    def histogram(self) -> tuple[Tensor, Tensor]:
        """An atom gets a cell of almost no width, whose density is its mass / its gap's width."""
        (z, density), units = self.base.histogram, self.units
        if not units.warp or not units.has_atoms:
            middles = units.decode(torch.lerp(z[:, :-1], z[:, 1:], 0.5))
            return units.decode(z), density / units.slope(middles)
        atoms, widths = units.atoms.T, units.warp.width * units.plain.slope(units.atoms).T
        slivers = torch.cat([atoms, atoms + SLIVER * widths.maximum(atoms.abs())], 1)
        edges = torch.cat([units.bounded(z), slivers.expand(len(z), -1)], 1).sort(1).values
        middles = torch.lerp(edges[:, :-1], edges[:, 1:], 0.5)
        cell = torch.searchsorted(z.contiguous(), units.encode(middles))
        density = pad(density, (1, 1)).gather(1, cell) / units.slope(middles)
        for atom, width in zip(atoms[0], widths[0], strict=True):
            mass = self.log_prob(atom.expand(len(z), 1)).exp()[:, None]
            density = density.where(edges[:, :-1] != atom, mass / width)
        return edges, density * (edges.diff() > 0)

    def quantiles(self, levels: Tensor) -> Tensor:
        return self.units.rounded(self.units.bounded(self.base.quantiles(levels)))

    def cdf(self, y: Tensor) -> Tensor:
        """Return each target's P(Y ≤ y), shape (n, d)."""
        z = self.units.encode(y.floor() + 0.5 if self.units.whole else y, share=1.0)
        return self.base.cdf(z).where(y >= self.units.low, 0.0).where(y < self.units.high, 1.0)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return the log density, or for a whole number or an atom, the log probability."""
        units = self.units
        density = self.base.log_prob(units.encode(y)) - units.slope(y).log().sum(1)
        if not units.whole and not (units.has_atoms and y.shape[1] == 1):
            return density
        y = units.rounded(y)
        below = y - 1 if units.whole else y.nextafter(y.new_tensor(-math.inf))
        mass = (self.cdf(y) - self.cdf(below))[:, 0]
        least = 1 / self.base.draws.shape[1] if isinstance(self.base, Draws) else LEAST_MASS
        own = mass.log().where(mass > LEAST_MASS, density.clamp(max=math.log(least)))
        return own if units.whole else own.where(units.is_atom(y)[:, 0], density)
