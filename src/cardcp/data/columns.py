"""How one column becomes a network's inputs. Each is fitted on training rows, and saved as JSON.

A column's raw values are float64, with NaN where they are missing: a number itself, a date's days
since 1970, the share of a day that has passed, or the place of a category among its levels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.errors import warn
from cardcp.tables import Levels

HEAVY = 2.0  # a tail is heavy if it makes the sd this many times the robust one
FARTHEST = 100.0  # in standard deviations
ONE_HOT_LEVELS = 24  # the commonest levels, which get an input each
MOST_LEVELS = 50_000  # rarer ones count as unseen
EFFECT_FOLDS = 10
PERIODS = (1.0, 7.0, 365.2425)  # in days
ROUNDING = 1e-15  # values that differ by this share are the same
MARGIN = 0.02  # dates this share of the training span beyond it still count as within it


@dataclass(frozen=True)
class Number:
    """Standardised, after asinh((x - centre) / knee) has drawn in any heavy tail.

    Attributes:
        knee: 0 if there is no such tail.
        gaps: Whether some training rows lack a value. An extra input then says which.
        low: For a target, a natural bound that predictions keep to.
        high: Likewise.
        unused: Why an input reads as 0 whatever its value: "constant", or "copy" of a date.
    """

    name: str
    centre: float = 0.0
    knee: float = 0.0
    mean: float = 0.0
    scale: float = 1.0
    gaps: bool = False
    low: float | None = None
    high: float | None = None
    kind: str = "number"
    unused: str | None = None

    @classmethod
    def fit(cls, name: str, values: Tensor, robust: bool) -> Self:
        known = values[~values.isnan()]
        centre = known.median().item() if len(known) else 0.0
        distances = (known - centre)[known != centre].abs()
        column = cls(name, centre, gaps=0 < len(known) < len(values))
        if not len(distances):
            return column
        spread = 1.4826 * distances.median().item()
        if robust and known.std() > HEAVY * spread:
            column = replace(column, knee=spread)
        drawn_in = column._drawn_in(known)
        return replace(column, mean=drawn_in.mean().item(), scale=drawn_in.std(correction=0).item())

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        numbers = as_numbers(values)
        if self.unused == "constant":
            other = ~np.isnan(numbers) & ~np.isclose(numbers, self.centre, ROUNDING, 0)
            _warn_if_most(
                other, f"a value of {self.name}", "It was constant then, so it is ignored."
            )
        if not self.gaps:
            _warn_if_most(np.isnan(numbers), f"a gap in {self.name}", "It reads as the mean.")
        return numbers

    def encode(self, values: Tensor) -> Tensor:
        """Turn shape (n,) into shape (n, width). A missing value reads as the mean."""
        return Numbers([self]).encode(values[:, None])

    def _drawn_in(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.knee).asinh() if self.knee else values - self.centre


class Numbers:
    """Encodes several `Number` columns at once."""

    def __init__(self, columns: Sequence[Number]) -> None:
        stored = [[c.centre, c.knee or 1.0, c.mean, c.scale] for c in columns]
        self.centre, self.knee, self.mean, self.scale = torch.tensor(stored, dtype=torch.float64).T
        self.heavy, self.unused, self.gaps = (
            [j for j, column in enumerate(columns) if getattr(column, name)]
            for name in ("knee", "unused", "gaps")
        )

    def encode(self, values: Tensor) -> Tensor:
        """Return each column's input, and then a flag for each that has `gaps`."""
        z = values - self.centre
        if self.heavy:
            z[:, self.heavy] = (z / self.knee)[:, self.heavy].asinh()
        z = z.sub_(self.mean).div_(self.scale).clamp_(-FARTHEST, FARTHEST)
        if self.gaps:
            z = torch.cat([z, z[:, self.gaps].isnan()], 1)
        if self.unused:
            z[:, self.unused] = 0
        return z.nan_to_num_()


@dataclass(frozen=True)
class Date:
    """A trend, and the day's, week's and year's waves. A time of day is a date on day 0.

    Attributes:
        periods: Those that the training dates go round at least twice, and do not all agree on.
        holds: Whether the trend keeps its last value beyond the training dates. If not, it reads
            as missing there, and an extra input says so.
    """

    name: str
    first: float
    last: float
    periods: list[float]
    gaps: bool
    kind: str = "date"
    holds: bool = True

    @classmethod
    def fit(cls, name: str, days: Tensor, kind: str = "date") -> Self:
        known = days[~days.isnan()] if not days.isnan().all() else days.new_zeros(1)
        first, last = known.min().item(), known.max().item()
        periods = [p for p in PERIODS if last - first >= 2 * p] if kind == "date" else [1.0]
        periods = [p for p in periods if (2j * math.pi * known / p).exp().mean().abs() < 0.9999]
        return cls(name, first, last, periods, bool(days.isnan().any()), kind)

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.gaps + (not self.holds)

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        days = as_numbers(values)
        if not self.gaps:
            _warn_if_most(np.isnan(days), f"a gap in {self.name}", "It reads as the mean.")
        return days

    def encode(self, days: Tensor) -> Tensor:
        share = ((days - self.first) / (self.last - self.first or 1.0))[:, None]
        trend = math.sqrt(12) * (share.clamp(0, 1) - 0.5)
        angles = 2 * math.pi * days[:, None] / days.new_tensor(self.periods)
        flags = [days.isnan()[:, None]] if self.gaps else []
        if not self.holds:
            beyond = ((share - 0.5).abs() > 0.5 + MARGIN) & (self.first < self.last)
            trend, flags = trend * (~beyond & (self.first < self.last)), [*flags, beyond]
        return torch.cat([trend, angles.sin(), angles.cos(), *flags], 1).nan_to_num()


@dataclass(frozen=True)
class Category:
    """The commonest levels one-hot. With more levels than that, also each one's effect on y.

    Attributes:
        levels: Commonest first. None is the level of missing values.
        shares: Of the training rows in each one-hot level. An unseen level reads as these.
        effects: For each level, the shrunken means of a few standardised outcomes.
    """

    name: str
    levels: list[str | None]
    shares: list[float]
    effects: list[list[float]]
    kind: str = "category"

    @classmethod
    def fit(cls, name: str, values: pd.Series, outcomes: Tensor, robust: bool) -> Self:
        """Take `outcomes` of shape (n, k). The papers' `plain` form leaves the last level out."""
        counts = values.astype(object).value_counts(dropna=False).items()
        found = [(None if pd.isna(level) else str(level), n) for level, n in counts]
        found = sorted(found, key=lambda pair: (-pair[1], pair[0] or ""))[:MOST_LEVELS]
        hot = found[:ONE_HOT_LEVELS] if robust else found[:-1]
        column = cls(name, [level for level, _ in found], [n / len(values) for _, n in hot], [])
        if not robust or len(found) <= ONE_HOT_LEVELS:
            return column
        places = torch.from_numpy(column.parse(values)).long()
        return replace(column, effects=column._effects(places, outcomes)[:-1].tolist())

    @property
    def width(self) -> int:
        return len(self.shares) + (len(self.effects[0]) if self.effects else 0)

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        """An unseen level comes after all the others."""
        given = values.astype("category").cat
        found = [self._levels.find(level) for level in [*given.categories, None]]
        places = [self._places.get(level, len(self.levels)) for level in found]
        parsed = np.array(places, float)[given.codes.to_numpy()]
        known = next((level for level in self.levels if level is not None), "")
        advice = f"Check that they are written as they were then, such as {known!r}."
        _warn_if_most(parsed == len(self.levels), f"a value of {self.name}", advice)
        return parsed

    def encode(self, places: Tensor) -> Tensor:
        return self._table[places.long()]

    def encode_training(self, places: Tensor, outcomes: Tensor, groups: Tensor) -> Tensor:
        """Like `encode`, with a row's effects taken from other groups, or y would leak into x."""
        encoded, folds = self.encode(places), groups % EFFECT_FOLDS
        for fold in range(EFFECT_FOLDS if self.effects else 0):
            own = folds == fold
            effects = self._effects(places[~own].long(), outcomes[~own])
            encoded[own, len(self.shares) :] = effects[places[own].long()].float()
        return encoded

    def _effects(self, places: Tensor, outcomes: Tensor) -> Tensor:
        """Shrink each level's mean by empirical Bayes. The last row, of unseen levels, is 0."""
        size = len(self.levels) + 1
        counts = places.bincount(minlength=size)[:, None].double()
        sums = outcomes.new_zeros(size, outcomes.shape[1]).index_add(0, places, outcomes)
        means = sums / counts.clamp(min=1)
        freedom = max(1, len(places) - int(counts.count_nonzero()))
        within = (outcomes - means[places]).square().sum(0) / freedom
        between = (outcomes.square().mean(0) - within).clamp(min=1e-3)
        effects = sums / (counts + (within / between).clamp(min=0.1))
        return effects.index_fill(0, torch.tensor(size - 1), 0)

    @cached_property
    def _levels(self) -> Levels:
        return Levels(self.levels)

    @cached_property
    def _places(self) -> dict[str | None, int]:
        return {level: place for place, level in enumerate(self.levels)}

    @cached_property
    def _table(self) -> Tensor:
        hot = torch.cat(
            [torch.eye(len(self.levels), len(self.shares)), torch.tensor([self.shares])]
        )
        if not self.effects:
            return hot
        return torch.cat([hot, torch.tensor([*self.effects, [0.0] * len(self.effects[0])])], 1)


Column = Number | Date | Category
KINDS: dict[str, type[Column]] = {
    "number": Number,
    "date": Date,
    "time": Date,
    "category": Category,
}


def fit_column(name: str, values: pd.Series, outcomes: Tensor, robust: bool) -> Column:
    """Fit the encoder that suits the dtype of a column's training rows."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return Category.fit(name, values, outcomes, robust)
    numbers = torch.from_numpy(as_numbers(values))
    if values.dtype.kind in "mM":
        return Date.fit(name, numbers, "date" if values.dtype.kind == "M" else "time")
    return _fit_input(name, numbers, robust)


def as_numbers(values: pd.Series) -> NDArray[np.float64]:
    """Return numbers as they are, and dates and times of day in days since 1970 or midnight."""
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0).as_unit("s")
    if values.dtype.kind == "m":
        return values.to_numpy() / np.timedelta64(1, "D")
    return values.to_numpy(np.float64, copy=True)


def _fit_input(name: str, values: Tensor, robust: bool) -> Number:
    known = values[~values.isnan()]
    size = known.abs().max().item() if len(known) else 0.0
    if not size or known.max() - known.min() <= ROUNDING * size:
        return replace(Number.fit(name, values, robust), unused="constant")
    if 1e-100 < size < 1e100:
        return Number.fit(name, values, robust)
    unit = Number.fit(name, values / size, robust)  # squares would overflow, or vanish
    if unit.knee:
        return replace(unit, centre=unit.centre * size, knee=unit.knee * size)
    return replace(unit, centre=unit.centre * size, mean=unit.mean * size, scale=unit.scale * size)


def _warn_if_most(new: NDArray[np.bool_], what: str, advice: str) -> None:
    if 2 * new.sum() > len(new):
        share = f"{new.sum():,} of {len(new):,} rows ({100 * new.mean():.3g}%)"
        warn(f"{share} have {what} that training never had. {advice}")
