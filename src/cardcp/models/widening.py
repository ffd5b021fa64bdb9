"""Uncertainty that grows with a row's distance from a table's training rows.

An input that lies δ standard deviations beyond its range adds the variance ρ δ (1 + δ / 8), and
a value that training never had adds the variance that its column explains. `errors_beyond` learns
both. Numbers are blurred by that variance, and logits are divided by √(1 + variance).
A row within every range is left as it is.

Shapes: n rows, p columns, q encoded inputs, d outputs.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cardcp.batch import Batch
from cardcp.conformal.extent import Extent
from cardcp.data.given import GivenRows
from cardcp.data.preprocessing import Preprocessing
from cardcp.distributions.units import Decoded, Units
from cardcp.tracing import may_have
from cardcp.training.extrapolation import errors_beyond

MOST_NUMBERS = 2**23  # rows × columns of the sample that gives the ranges
SPLIT_ROWS = 2048  # rows that `errors_beyond` learns from
# An input that explains none of f is clamped this many standard deviations beyond its range. One
# that explains all of f may go eleven times as far, since its trend is then the best guess.
MARGIN = 3.0
CURVE = 8.0  # standard deviations, from which the variance grows more as δ² than as δ
SAFETY = 0.3  # the typical length is an estimate, so rows a whole sd away get this share more
USUAL_REACH = 6.0  # the targets' range in standard deviations, where it is not known
Z = 1.645  # half of a normal's central 90%
MATTERS = 0.005  # the share of f's variance that an input must explain
FLAGGED = math.log(20)  # from this surprise (see `Extent`), an interval has the typical length
LEARNED = ("held", "rates", "unknown", "matters", "most", "typical")


class Doubt(NamedTuple):
    """How unfamiliar some raw rows are, and how far their predictions are to be widened.

    Attributes:
        x: The rows with their far values clamped, for f_φ to read.
        unfamiliar: A mask of the values that are unfamiliar, shape (n, p).
        variance: The variance to add, in f's units, shape (n, d).
        least_length: The least length of an interval, as a share of the typical one, shape (n, d).
    """

    x: Tensor
    unfamiliar: Tensor
    variance: Tensor
    least_length: Tensor

    @property
    def factor(self) -> Tensor:
        """The factor that flattens the logits, shape (n, 1)."""
        return (1 + self.variance.mean(1, keepdim=True)).rsqrt()


class Widening(nn.Module):
    """Until it is fitted, it finds no row unfamiliar, and has no state.

    Its tensors are not buffers: like raw rows, they must stay on the CPU in double precision.

    Attributes:
        held: The least and the greatest raw value that f_φ reads, shape (2, p).
        rates: Each input's ρ, below its range and above it, shape (2, q, d).
        unknown: The variance that each column explains, shape (p, d).
        matters: From 0 to 1, whether each column matters to each output, shape (p, d).
        most: The greatest variance to add, shape (d,).
        typical: The median length of 90% intervals, in the targets' own units, shape (d,).
    """

    extent: Extent | None = None
    held: Tensor
    rates: Tensor
    unknown: Tensor
    matters: Tensor
    most: Tensor
    typical: Tensor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.extent:
            own = self.extent._asdict() | {name: getattr(self, name) for name in LEARNED}
            destination.update({prefix + name: value for name, value in own.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *_: Any) -> None:
        if f"{prefix}held" in state:
            self.extent = Extent(*(state[prefix + name] for name in Extent._fields))
            vars(self).update({name: state[prefix + name] for name in LEARNED})

    def fit(self, rows: Batch, known: Preprocessing) -> None:
        """Learn the ranges and the rates from the rows of an `OutOfFold`."""
        familiar, target, d = known.familiar, known.target, known.outputs
        order = torch.randperm(len(rows.y), generator=torch.Generator().manual_seed(0))
        order = order[: max(SPLIT_ROWS, MOST_NUMBERS // (d + known.inputs))]
        f, x, _ = rows.x[order].tensor_split([d, d + known.inputs], 1)
        self.extent = extent = Extent.of(x * familiar.steady, familiar.ranged)

        f = f - f.mean(1, keepdim=True) if target.classes else f
        x, f = x[:SPLIT_ROWS].clamp(*extent.ends.to(x)), f[:SPLIT_ROWS]
        y = target.y0(rows.y[order[:SPLIT_ROWS]])
        self.rates, self.unknown = errors_beyond(x, f, y, familiar)
        if not target.continuous:  # logits rise at about this rate, and must flatten faster
            self.rates += self.unknown[familiar.owners]
        shares = self.unknown / f.var(0).clamp(min=1e-12)
        self.matters = (shares / MATTERS).clamp(max=1)
        margins = MARGIN * (1 + 10 * shares.amax(1).clamp(max=1))[familiar.owners]
        self.held = familiar.raw_ends(extent.ends + margins * torch.tensor([[-1.0], [1.0]]))
        reach = target.reach or [USUAL_REACH if target.continuous else math.inf] * d
        self.most = (torch.tensor(reach).double() / Z).square()  # an interval then holds every y
        self.typical = torch.zeros_like(self.most)

    def fit_typical_length(self, held_out: Any) -> None:
        """Set `typical` from CARD's prediction of rows that it did not train on."""
        own = getattr(held_out, "distribution", None)
        if self.extent and isinstance(own, Decoded):
            ends = own.unrounded[:200].quantiles(torch.tensor([0.05, 0.95], dtype=torch.float64))
            self.typical = ends.diff(dim=1)[:, 0].median(0).values

    def doubt(self, x: Any, known: Preprocessing) -> Doubt | None:
        """Measure how unfamiliar these raw rows are. Return None if all are familiar."""
        if (extent := self.extent) is None:
            return None
        familiar, beyond = known.familiar, extent.beyond(known.encode_x(x))
        unseen = familiar.unseen(x) & ~familiar.learned
        distances = familiar.by_column(beyond.amax(0))
        if not may_have(unfamiliar := unseen | (distances > 0)):
            return None
        surprises = familiar.by_column(extent.input_surprises(beyond))
        far = _greatest(beyond + beyond**2 / CURVE, self.rates).amax(0)
        # A value far out is likely a mistake, which misleads f_φ by the slope times the distance.
        far = far.maximum(((distances - 1).relu() @ self.unknown.sqrt()).square())
        variance = (far + unseen.double() @ self.unknown).minimum(self.most)
        least_length = (surprises - FLAGGED + 1).clamp(0, 1).maximum(unseen)
        least_length *= 1 + SAFETY * distances.maximum(unseen).clamp(max=1)
        held = x.clamp(*self.held).where(distances > 0, x)
        held = GivenRows.of(held, x.given) if isinstance(x, GivenRows) else held
        return Doubt(held, unfamiliar, variance, _greatest(least_length, self.matters))

    def least_variance(self, doubt: Doubt, centre: Tensor, units: Units) -> Tensor:
        """Return the variance, (n, d), that gives a normal's 90% interval the `least_length`."""
        # Rounding to whole numbers may shorten an interval by up to 1.
        rounding = (2 * (doubt.least_length - 1) / SAFETY).clamp(0, 1) * units.whole
        wanted, centre = doubt.least_length * self.typical + rounding, centre.cpu().double()
        sds, steps = torch.logspace(-4, 0, 97, dtype=torch.float64), wanted.new_zeros(()).long()
        for stride in (10, 1):  # count the sds that are too small: the tens, then the ones
            tried = (steps + stride * torch.arange(1, 10)[:, None, None] - 1).clamp(max=96)
            reach = Z * self.most.sqrt() * sds[tried]
            lengths = units.bounded(centre + reach) - units.bounded(centre - reach)
            steps = steps + stride * (lengths < wanted).sum(0)
        return self.most * sds[steps.clamp(max=96)].square() * (steps > 0)


def _greatest(amounts: Tensor, weights: Tensor) -> Tensor:
    """Return about the greatest of each row's weighted amounts, as their 16-norm.

    Columns that move together would be counted several times in a sum.
    """
    return (amounts.square().square().square().square() @ weights**16) ** (1 / 16)
