"""Estimating f_φ's error beyond the range of its training rows, by splits within that range.

Training f_φ again for every split would take too long. A ridge regression of f on random features
stands in for it, and is refitted in a millisecond. A split sets aside the rows at one end of one
input. On those rows, two predictions are compared with the regression on all rows: a regression
that was refitted without them, and one with that input clamped at the split's edge. Networks level
off more than the regression does, so both differences count.

Shapes: n rows, q inputs, p columns, d outputs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from cardcp.data.familiar import Familiar

MOST_INPUTS = 128  # of a wider table, those most correlated with f
MOST_SPLIT = 16  # inputs that get splits: those that matter most
FEATURES, GAIN = 192, 2.0  # the number of random features, and the sd of their arguments
PENALTIES = 10.0 ** torch.arange(-2, 4, dtype=torch.float64)
OUTER = 0.15  # the share of rows that a split sets aside
NEAREST = 0.05  # is added to each distance, or close values would give a huge rate
# These three gave the best interval scores on development tables, none of them a benchmark's.
REFITTED, HELD, STEEPEST = 0.5, 0.15, 1.5  # the two differences' weights, and the greatest rate


class Errors(NamedTuple):
    """Variances of the error in f.

    Attributes:
        rates: For each unit below an input's range, and above it: shape (2, q, d).
        unknown: When a column's value is unknown, shape (p, d).
    """

    rates: Tensor
    unknown: Tensor


@dataclass(frozen=True)
class Ridge:
    """f ≈ [1, x, silu(x W + b)] β, where `gram` β = `moments`, and `gram` holds the penalty."""

    weights: Tensor
    offsets: Tensor
    gram: Tensor
    moments: Tensor

    @classmethod
    def fit(cls, x: Tensor, f: Tensor, y: Tensor, scales: Tensor) -> Self:
        """Fit to f. `scales` weigh the inputs in the features, and y chooses the penalty by GCV."""
        generator = torch.Generator().manual_seed(0)
        random = GAIN * torch.randn(len(scales) + 1, FEATURES, generator=generator, dtype=x.dtype)
        new = cls(random[1:] * (scales / scales.norm().clamp(min=1e-12))[:, None], random[0], f, f)
        gram = (design := new.design(x)).T @ design
        values, vectors = torch.linalg.eigh(gram)
        inverse = 1 / (values + PENALTIES[:, None])
        explained = (vectors.T @ (design.T @ y)).square().sum(1) * inverse * (2 - values * inverse)
        errors = (y.square().sum() - explained.sum(1)) / (len(x) - (values * inverse).sum(1)) ** 2
        gram.diagonal().add_(PENALTIES[errors.argmin()])
        return replace(new, gram=gram, moments=design.T @ f)

    def design(self, x: Tensor) -> Tensor:
        return torch.cat([pad(x, (1, 0), value=1.0), silu(x @ self.weights + self.offsets)], 1)

    def solution(self, design: Tensor | None = None, f: Tensor | None = None) -> Tensor:
        """Return β. Given some rows' `design` and `f`, fit it without those rows."""
        if design is None or f is None:
            return torch.linalg.solve(self.gram, self.moments)
        return torch.linalg.solve(self.gram - design.T @ design, self.moments - design.T @ f)


def errors_beyond(x: Tensor, f: Tensor, y: Tensor, familiar: Familiar) -> Errors:
    """Estimate the variances from encoded rows, f_φ's out-of-fold outputs, and the rows' y_0."""
    f, y = (each.double() - each.double().mean(0) for each in (f, y))
    rates = f.new_zeros(2, x.shape[1], f.shape[1])
    unknown = f.new_zeros(len(familiar.shares), f.shape[1])
    correlations = (x.T @ f.to(x)).norm(dim=1) / (x - x.mean(0)).norm(dim=0).clamp(min=1e-6)
    used = correlations.argsort(descending=True, stable=True)[:MOST_INPUTS]
    x, owners, blank = x[:, used].double(), familiar.owners[used], familiar.blank[used].double()

    scales, some = x.new_ones(len(used)), x[:256]
    for _ in range(2):  # the first fit finds the inputs that matter, and the second favours them
        ridge = Ridge.fit(x, f, y, scales)
        whole, seen = ridge.solution(), ridge.design(some)
        for column in owners.unique():
            changes = ridge.design(some.where(owners != column, blank)) - seen
            unknown[column] = (changes @ whole).square().mean(0)
        scales = unknown[owners].sum(1) ** 0.25

    rates[:, used] = REFITTED * unknown[owners]  # for the inputs that get no split
    order = scales.argsort(descending=True, stable=True)
    for j in order[familiar.ranged[used][order]][:MOST_SPLIT]:
        for side, sign in enumerate((-1, 1)):
            edge = _edge(values := sign * x[:, j])
            if (outer := values > edge).any():
                design, held = ridge.design(x[outer]), x[outer].index_fill(1, j, sign * edge)
                misses = REFITTED * (design @ (ridge.solution(design, f[outer]) - whole)).square()
                misses += HELD * ((design - ridge.design(held)) @ whole).square()
                rates[side, used[j]] = misses.sum(0) / (values[outer] - edge + NEAREST).sum()
    return Errors(rates.minimum(STEEPEST * f.var(0).clamp(min=1)), unknown)


def _edge(values: Tensor) -> Tensor:
    """Return the greatest value that a split keeps. Unless all are equal, some lie above it."""
    lower = values[values < values.max()]
    edge = values.quantile(1 - OUTER, interpolation="lower")
    return edge.minimum(lower.max()) if len(lower) else edge
