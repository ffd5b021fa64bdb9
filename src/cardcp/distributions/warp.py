"""The map from the networks' units z to the diffusion's, t, which models atoms and bounds.

An atom, a value that many rows share, becomes a gap: all of the gap decodes to that value. A bound
that no row lies on recedes to infinity, by an inverse softplus, so that no draw reaches it. Both
are about as wide as f_φ's error. Elsewhere t is z, or z and a constant.

Shapes: d targets, A atoms of each.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

SOFTNESS = 0.5  # the scale of a bound's softplus, as a share of a gap's width
BUMP = 0.125  # the sd of an atom's rows about the middle of its gap, as a share of its width
NEAREST = 1e-10  # nearer than this to a bound, in units of its softness, the map is linear
LEARNED = 1e-5  # training rows are kept this far from a bound, which float32 can resolve
SIDES = (1, -1)  # the direction from the lower bound, and from the upper, towards the targets


@dataclass(frozen=True)
class Warp:
    """A rising map for each target.

    Attributes:
        ends: The soft bounds, shape (2, d), or infinite.
        atoms: Shape (A, d), rising, and padded with ∞ where a target has fewer.
        lowered: How many gaps lie below the values that are not moved, shape (d,).
        width: The width of a gap, shape (d,).
    """

    ends: Tensor
    atoms: Tensor
    lowered: Tensor
    width: Tensor

    @cached_property
    def gaps(self) -> Tensor:
        """Where each atom's gap starts and ends, shape (2, A, d)."""
        below = torch.arange(len(self.atoms))[:, None] - self.lowered
        start = self._opened(self.atoms)[0].where(self.atoms.isfinite(), math.inf)
        return start + self.width * torch.stack([below, below + 1])

    def forward(self, z: Tensor, passed: Tensor) -> Tensor:
        """Return t, given the number of gaps below z, which at an atom is a fraction."""
        return self._opened(z)[0] + self.width * (passed - self.lowered)

    def inverse(self, t: Tensor) -> Tensor:
        passed = sum((t - start).clamp(min=0).minimum(self.width) for start in self.gaps[0])
        z, softness = t - passed + self.width * self.lowered, SOFTNESS * self.width
        for side, end in reversed(self._steps):
            x = side * (z - end) / softness
            inside = x.clamp(min=math.log(NEAREST))
            distance = inside.logaddexp(x.new_zeros(())) + NEAREST * (x - inside)
            z = (end + side * softness * distance).where(end.isfinite(), z)
        return z

    def slope(self, z: Tensor) -> Tensor:
        """Return dz/dt, away from the atoms."""
        return self._opened(z)[1]

    def learnable(self, z: Tensor) -> Tensor:
        """Keep training rows off the soft bounds."""
        margin = LEARNED * SOFTNESS * self.width
        return z.clamp(self.ends[0] + margin, self.ends[1] - margin)

    @cached_property
    def _steps(self) -> list[tuple[int, Tensor]]:
        """Each finite bound with its side. Removing the lower one moves the upper a little."""
        low, high = self.ends
        high = self._opening(high, 1, low)[0].where(high.isfinite(), high)
        return [step for step in zip(SIDES, (low, high), strict=True) if step[1].isfinite().any()]

    def _opened(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Send the soft bounds to infinity. Return the new z, and the slope d(old) / d(new)."""
        slope = torch.ones_like(z)
        for side, end in self._steps:
            z, own = self._opening(z, side, end)
            slope = slope * own
        return z, slope

    def _opening(self, z: Tensor, side: int, end: Tensor) -> tuple[Tensor, Tensor]:
        x = side * (z - end) / (softness := SOFTNESS * self.width)
        inside = x.clamp(min=NEAREST)
        slope = -(-inside).expm1()
        t = end + side * softness * (inside + slope.log() + (x - inside) / NEAREST)
        return t.where(end.isfinite(), z), slope.where(end.isfinite(), 1.0)
