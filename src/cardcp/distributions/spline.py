"""Monotone rational-quadratic splines (Gregory and Delbourgo 1982), one per row.

They rise strictly, have a continuous slope, and can be inverted in closed form.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


class MonotoneSpline:
    """The curves through knots (z, y), each of shape (n, K), continued straight at both ends."""

    def __init__(self, z: Tensor, y: Tensor) -> None:
        self.z, self.y = z.contiguous(), y.contiguous()
        width = z.diff()
        secant = y.diff() / width
        left, right = width[:, :-1] + 2 * width[:, 1:], 2 * width[:, :-1] + width[:, 1:]
        # A harmonic mean stays near the smaller secant, so a jump does not bend its neighbours.
        inner = (left + right) / (left / secant[:, :-1] + right / secant[:, 1:])
        self.slopes = torch.cat([secant[:, :1], inner, secant[:, -1:]], 1)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of splines, which may have different numbers of knots."""
        knots = max(part.z.shape[1] for part in parts)
        z, y = zip(*(lengthen(part.z, part.y, knots) for part in parts), strict=True)
        return cls(torch.cat(z), torch.cat(y))

    def __getitem__(self, rows: Tensor | slice) -> "MonotoneSpline":
        return MonotoneSpline(self.z[rows], self.y[rows])

    def __call__(self, z: Tensor) -> Tensor:
        """Return y(z), for `z` of shape (n, m)."""
        inside = z.clamp(self.z[:, :1], self.z[:, -1:])
        z0, width, y0, height, d0, d1 = self._pieces(self.z, inside)
        secant, u = height / width, (inside - z0) / width
        both = u * (1 - u)
        share = (secant * u * u + d0 * both) / (secant + (d0 + d1 - 2 * secant) * both)
        return y0 + height * share + (z - inside) * torch.where(z < inside, d0, d1)

    def invert(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return z(y) and the slope dy/dz there, for `y` of shape (n, m)."""
        inside = y.clamp(self.y[:, :1], self.y[:, -1:])
        z0, width, y0, height, d0, d1 = self._pieces(self.y, inside)
        secant, share = height / width, (inside - y0) / height
        bend = d0 + d1 - 2 * secant
        a, b, c = secant - d0 + share * bend, d0 - share * bend, -secant * share
        u = (2 * c / (-b - (b * b - 4 * a * c).clamp(min=0).sqrt())).clamp(0, 1)
        both = u * (1 - u)
        slope = (d1 * u * u + 2 * secant * both + d0 * (1 - u) ** 2) * (
            secant / (secant + bend * both)
        ).square()
        return z0 + width * u + (y - inside) / slope, slope

    def _pieces(self, knots: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Return the start, extent and end slopes of the piece in which each value falls."""
        start = (torch.searchsorted(knots, values.contiguous()) - 1).clamp(0, knots.shape[1] - 2)
        columns = self.z, self.z.diff(), self.y, self.y.diff(), self.slopes, self.slopes[:, 1:]
        return tuple(column.gather(1, start) for column in columns)


def lengthen(z: Tensor, y: Tensor, knots: int) -> tuple[Tensor, Tensor]:
    """Return the same curves with `knots` knots each, by adding some on the straight right tail."""
    steps = torch.arange(1, knots - z.shape[1] + 1)
    slope = y[:, -2:].diff() / z[:, -2:].diff()
    return torch.cat([z, z[:, -1:] + steps], 1), torch.cat([y, y[:, -1:] + slope * steps], 1)
