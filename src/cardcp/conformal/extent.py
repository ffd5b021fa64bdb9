"""A summary of where reference rows lie, which scores how unusual a new row is. It stores no row.

The score, or surprise, is about -log of the share of reference rows that are as extreme. There are
two kinds:

- An input's, from its distance beyond the end of its range, in a tail that is taken as exponential.
- The whole row's, from its Mahalanobis distance, which shows inputs that do not go together.

Surprises only rank rows. `Novelty` turns the ranks into p-values, whatever the true tails are.
Shapes: n rows, q inputs, k principal axes.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

BLOCK = 5  # each stored value is an average over at least this many rows
TAIL = 20  # rows that give a tail's scale
STRAY = 5.0  # outliers are clipped at this many times the spread of the rest of their tail
LEAST_SCALE = 0.02  # the least scale of a tail, for standardised inputs
LEAST_VARIANCE = 0.01  # along any axis, as a share of the inputs' mean variance
MOST_AXES, ROWS_PER_AXIS = 64, 10
ROUNDING = 1e-5  # so that a value which many rows share at an end is within the range
MOST_ROWS = 4096  # the axes are fitted to at most this many
SIDES = torch.tensor([-1.0, 1.0], dtype=torch.float64)[:, None, None]


class Extent(NamedTuple):
    """The reference rows' ranges, and their Gaussian.

    Attributes:
        ends: Each input's lower and upper end, shape (2, q): the mean of the `BLOCK` outermost
            values, moved out by their spread. Infinite for an input whose range is not checked.
        tails: The scale of each tail, shape (2, q).
        mean: Shape (q,).
        axes: A, shape (q, k), such that the precision matrix is proportional to I - A Aᵀ.
        distance: The 90th percentile of the log distance, and the scale of its tail.
        rows: The number of reference rows.
    """

    ends: Tensor
    tails: Tensor
    mean: Tensor
    axes: Tensor
    distance: Tensor
    rows: Tensor

    @classmethod
    def of(cls, x: Tensor, ranged: Tensor) -> Self:
        """Summarise rows of shape (n, q). `ranged` marks the inputs whose ranges are checked."""
        signs, count = x.new_tensor([-1.0, 1.0]).double()[:, None], min(TAIL, n := len(x))
        top = torch.stack([x.T.topk(count, largest=high).values for high in (False, True)])
        top = _without_strays(top.double() * signs[..., None]) * signs[..., None]
        ends, inner = blended(top[..., :BLOCK]), top[..., -BLOCK:].mean(-1)
        # In an exponential tail, the value of rank r lies about log r scales below the first.
        tails = (ends - inner).abs() / math.log(TAIL / (BLOCK - 1))
        spread = top[..., :BLOCK].std(-1, correction=0) * 2
        ends = (ends + signs * spread.minimum(tails)).where(ranged, signs * math.inf)

        x = x[:: math.ceil(len(x) / MOST_ROWS)].double().clamp(*ends)
        mean = x.mean(0)
        variances, vectors = _principal(x - mean, min(MOST_AXES, len(x) // ROWS_PER_AXIS))
        total, rest = (x - mean).square().mean(0).sum(), max(1, x.shape[1] - len(variances))
        unexplained = (total - variances.sum()) / rest
        floor = unexplained.maximum(LEAST_VARIANCE * total / x.shape[1]) + 1e-12
        axes = vectors * (1 - floor / variances.clamp(min=floor)).sqrt()
        new = cls(ends, tails.clamp(min=LEAST_SCALE), mean, axes, ends, x.new_tensor(n))
        distances = new._log_distances(x)[0]
        start = distances.quantile(0.9)
        scale = (10 * (distances - start).relu().mean()).clamp(min=0.1)
        return new._replace(distance=torch.stack([start, scale]))

    def beyond(self, x: Tensor) -> Tensor:
        """Return how far each input lies below its range, and above it: shape (2, n, q)."""
        return torch.addcmul(-SIDES * self.ends[:, None] - ROUNDING, SIDES, x).relu()

    def input_surprises(self, beyond: Tensor) -> Tensor:
        """Return each input's surprise, (n, q), corrected for q tests. It is 0 within the range."""
        scales = (beyond / self.tails[:, None]).amax(0)
        at_end = (self.rows / self.ends.isfinite().sum().clamp(min=1)).log()
        return (scales + at_end.relu()).where(scales > 0, 0.0)

    def row_surprises(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's surprise, (n,), and how badly each input fits the others, (n, q)."""
        distances, pull = self._log_distances(x.double().clamp(*self.ends))
        start, scale = self.distance
        misfits = pull.abs() / (1 - self.axes.square().sum(1)).clamp(min=1e-12).sqrt()
        return math.log(10) + (distances - start) / scale, misfits

    def _log_distances(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - self.mean
        pull = centred - centred @ self.axes @ self.axes.T
        return (centred * pull).sum(1).clamp(min=1e-12).log(), pull


def blended(values: Tensor) -> Tensor:
    """Return a mean over the last axis, with uneven weights.

    With even weights, the mean of evenly spaced values could equal one of them, and reveal it.
    """
    weights = torch.arange(2, values.shape[-1] + 2, device=values.device).double().sqrt()
    return (values.double() @ (weights / weights.sum())).to(values.dtype)


def _without_strays(top: Tensor) -> Tensor:
    """Clip the first of some values in falling order, where they lie far beyond all the others.

    Otherwise one code such as -999 in a training row would stretch the range, and hide outliers.
    """
    last = top[..., :BLOCK][..., -1:]
    return top.minimum(last + (STRAY * (last - top[..., -1:])).clamp(min=STRAY * 0.1))


def _principal(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest variances of centred rows, and their axes as columns."""
    if min(x.shape) <= 512 or not count:
        _, sizes, rows = torch.linalg.svd(x, full_matrices=False)
        return sizes[:count].square() / len(x), rows[:count].T
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(x, count)
    return sizes.square() / len(x), axes
