"""How one column becomes a network's inputs. Each is fitted on training rows, and saved as JSON.

A column's raw values are float64: a number itself, a date's days since 1970, a time's share of the
day, or the index of a category's level. A missing number, date or time is NaN.

For privacy, every saved value is an aggregate, or is shared by at least `FEWEST_ROWS` rows.
"""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.tables import Levels
from cardcp.tables.spelling import commonest_spellings

FEWEST_ROWS = 5
HEAVY = 2.0  # a tail is heavy if it makes the sd this many times the robust one
FARTHEST = 100.0  # standard deviations, at which an input is clipped
ONE_HOT_LEVELS = 24  # the commonest levels, which get an input each
MOST_LEVELS = 50_000  # rarer ones are pooled
EFFECT_FOLDS = 10
PERIODS = (1.0, 7.0, 365.2425)  # in days
ROUNDING = 1e-15  # values that differ by this share are the same
MARGIN = 0.02  # dates this share of the training span beyond it still count as within it
FAR = 7.0  # median absolute deviations of the distinct dates, beyond which a date is an outlier
CALENDAR_CYCLE = 146_097_000  # 400,000 years: a whole number of days, weeks and years


@dataclass(frozen=True)
class Number:
    """A numeric column. It is standardised, after asinh((x - centre) / knee) if a tail is heavy.

    Attributes:
        knee: 0 if there is no such tail.
        gaps: Whether some training rows lack a value. An extra input then says which.
        low: For a target, the lower bound of its predictions.
        high: Their upper bound.
        unused: Why an input reads as 0 whatever its value: "constant", "copy" of a date, or
            "scarce" if under `FEWEST_ROWS` training rows have a value.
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
        median = known.median().item() if len(known) else 0.0
        distances = (known - median)[known != median].abs()
        column = cls(name, median, gaps=0 < len(known) < len(values))
        if not len(distances):
            return column
        column = replace(column, centre=median + (_middle(known) - median).mean().item())
        if robust and known.std() > HEAVY * 1.4826 * distances.median():
            column = replace(column, knee=1.4826 * _middle(distances).log().mean().exp().item())
        z = known - column.centre
        z = (z / column.knee).asinh() if column.knee else z
        return replace(column, mean=z.mean().item(), scale=z.std(correction=0).item())

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        return as_numbers(values)

    def encode(self, values: Tensor) -> Tensor:
        """Turn shape (n,) into shape (n, width). A missing value reads as the mean."""
        return Numbers([self]).encode(values[:, None])


class Numbers:
    """Encodes several `Number` columns at once."""

    def __init__(self, columns: Sequence[Number]) -> None:
        stored = [[c.centre, c.knee or 1.0, c.mean, c.scale] for c in columns]
        self.centre, self.knee, self.mean, self.scale = torch.tensor(stored, dtype=torch.float64).T
        heavy, unused = ([bool(getattr(c, key)) for c in columns] for key in ("knee", "unused"))
        self.heavy, self.unused = (torch.tensor(m) if any(m) else None for m in (heavy, unused))
        self.gaps = torch.tensor([j for j, c in enumerate(columns) if c.gaps], dtype=torch.long)

    def encode(self, values: Tensor) -> Tensor:
        """Return each column's input, and then a flag for each that has `gaps`."""
        z = values - self.centre
        z = z if self.heavy is None else (z / self.knee).asinh().where(self.heavy, z)
        z = z.sub_(self.mean).div_(self.scale).clamp_(-FARTHEST, FARTHEST)
        missing = z.isnan()
        z.masked_fill_(missing if self.unused is None else missing | self.unused, 0.0)
        return torch.cat([z, missing[:, self.gaps].to(z)], 1) if len(self.gaps) else z


@dataclass(frozen=True)
class Date:
    """A linear trend, and the sine and cosine of each period. A time of day is a date on day 0.

    Attributes:
        first: About the earliest training date, leaving out outliers such as 1900-01-01.
        last: Likewise the latest.
        periods: Of a day, a week and a year, those that the training dates span at least twice
            and in which their phase varies.
        holds: Whether the trend keeps its last value beyond the training dates. If not, it reads
            as missing there, and an extra input says so.
        early: If training has outliers before `first`, an extra input marks dates that are more
            than `early * (last - first)` days before it.
        late: Likewise after `last`.
    """

    name: str
    first: float
    last: float
    periods: list[float]
    gaps: bool
    kind: str = "date"
    holds: bool = True
    early: float | None = None
    late: float | None = None

    @classmethod
    def fit(cls, name: str, days: Tensor, kind: str = "date") -> Self:
        near = are_near(days) if kind == "date" else ~days.isnan()
        known = days[near].sort().values if near.sum() >= FEWEST_ROWS else days.new_zeros(1)
        span = (known[-1] - known[0]).item()
        periods = [p for p in PERIODS if span >= 2 * p] if kind == "date" else [1.0]
        periods = [p for p in periods if (2j * math.pi * known / p).exp().mean().abs() < 0.9999]
        first, last = _ends(known)
        far, unit = days[~near], last - first or 1.0
        early, late = _half_way((first - far) / unit), _half_way((far - last) / unit)
        return cls(name, first, last, periods, bool(days.isnan().any()), kind, True, early, late)

    @property
    def width(self) -> int:
        far = (self.early is not None) + (self.late is not None)
        return 1 + 2 * len(self.periods) + self.gaps + far + (not self.holds)

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        return as_numbers(values)

    def encode(self, days: Tensor) -> Tensor:
        span = self.last - self.first or 1.0
        share = ((days - self.first) / span)[:, None]
        trend = math.sqrt(12) * (share.clamp(0, 1) - 0.5)
        angles = 2 * math.pi * days[:, None] / days.new_tensor(self.periods)
        flags = [days.isnan()[:, None]] if self.gaps else []
        if self.early is not None or self.late is not None:
            real = days - CALENDAR_CYCLE * (days / CALENDAR_CYCLE).round()  # undoes `hide_trends`
            for start, past in (self.early, self.first - real), (self.late, real - self.last):
                if start is not None:
                    flags.append((past[:, None] / span - start).relu().tanh())
        if not self.holds:
            beyond = ((share - 0.5).abs() > 0.5 + MARGIN) & (self.first < self.last)
            trend, flags = trend * (~beyond & (self.first < self.last)), [*flags, beyond]
        return torch.cat([trend, angles.sin(), angles.cos(), *flags], 1).nan_to_num()


@dataclass(frozen=True)
class Category:
    """The commonest levels are one-hot. If there are more, every level is also target-encoded.

    Attributes:
        levels: Those with at least `FEWEST_ROWS` rows, commonest first. None means missing.
        shares: The share of the training rows in each one-hot level.
        effects: The target encoding: each level's shrunken means of a few standardised outcomes.
        pooled: The share of training rows in rarer levels, which are encoded as unseen ones are.
        marks: Whether pooled and unseen levels have a one-hot input of their own. If not, their
            one-hot inputs are `shares`.
    """

    name: str
    levels: list[str | None]
    shares: list[float]
    effects: list[list[float]]
    kind: str = "category"
    pooled: float = 0.0
    marks: bool = False

    @classmethod
    def fit(cls, name: str, values: pd.Series, outcomes: Tensor, robust: bool) -> Self:
        """`outcomes` has shape (n, k). Unless `robust`, all levels but the rarest are one-hot."""
        common = cls(name, _common_levels(values, outcomes), [], [])
        *counts, rare = np.bincount(common._find(values), minlength=len(common.levels) + 1).tolist()
        found = sorted(zip(common.levels, counts, strict=True), key=lambda p: (-p[1], p[0] or ""))
        hot = found[:ONE_HOT_LEVELS] if robust else found[:-1]
        column = replace(
            common,
            levels=[level for level, _ in found],
            shares=[n / len(values) for _, n in hot],
            pooled=rare / len(values),
            marks=rare >= FEWEST_ROWS,
        )
        if not robust or len(found) <= ONE_HOT_LEVELS:
            return column
        places = torch.from_numpy(column._find(values))
        return replace(column, effects=column._effects(places, outcomes)[:-1].tolist())

    @property
    def width(self) -> int:
        return len(self.shares) + self.marks + (len(self.effects[0]) if self.effects else 0)

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        """Return each row's index in `levels`, or `len(levels)` for a pooled or unseen one."""
        return self._find(values).astype(np.float64)

    def encode(self, places: Tensor) -> Tensor:
        return self._table[places.long()]

    def encode_training(self, places: Tensor, outcomes: Tensor, groups: Tensor) -> Tensor:
        """Like `encode`, with a row's effects taken from other groups, or y would leak into x."""
        encoded, folds = self.encode(places), groups % EFFECT_FOLDS
        for fold in range(EFFECT_FOLDS if self.effects else 0):
            own = folds == fold
            effects = self._effects(places[~own].long(), outcomes[~own])
            encoded[own, len(self.shares) + self.marks :] = effects[places[own].long()].float()
        return encoded

    def _find(self, values: pd.Series) -> NDArray[np.int64]:
        given = values.astype("category").cat
        found = [self._levels.find(level) for level in [*map(str, given.categories), None]]
        places = [self._places.get(level, len(self.levels)) for level in found]
        return np.array(places, np.int64)[given.codes.to_numpy()]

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
        hot = torch.eye(len(self.levels), len(self.shares))
        if self.marks:
            hot = torch.block_diag(hot, torch.ones(1, 1))
        else:
            hot = torch.cat([hot, torch.tensor([self.shares])])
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


def names(value: Any) -> list[str]:
    """Return the columns that a key names: none, one, or a list."""
    listed = value if pd.api.types.is_list_like(value) else [] if value is None else [value]
    return [str(name) for name in listed]


def as_numbers(values: pd.Series) -> NDArray[np.float64]:
    """Return numbers as they are, and dates and times of day in days since 1970 or midnight."""
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0).as_unit("s")
    if values.dtype.kind == "m":
        return values.to_numpy() / np.timedelta64(1, "D")
    return values.to_numpy(np.float64, copy=True)


def are_near(days: Tensor) -> Tensor:
    """Return a mask of the dates that are neither missing nor outliers among the distinct ones."""
    distinct = days[~days.isnan()].unique()
    distances = (distinct - distinct.median()).abs()
    near = (days - distinct.median()).abs() <= FAR * distances[distances > 0].median()
    return near if near.sum() >= FEWEST_ROWS else ~days.isnan()


def _ends(days: Tensor) -> tuple[float, float]:
    """Estimate the range of sorted dates without giving away one row's date.

    Each end is the mean of `FEWEST_ROWS` dates, moved out so that evenly spaced dates lie within.
    """
    low, high = (days[0] + (d - days[0]).mean() for d in (days[:FEWEST_ROWS], days[-FEWEST_ROWS:]))
    margin = (high - low) * FEWEST_ROWS / 2 / max(1, len(days) - FEWEST_ROWS)
    return (low - margin).item(), (high + margin).item()


def _half_way(distances: Tensor) -> float | None:
    """Return a power of 2 that is at most half of the least positive distance, if there is one."""
    beyond = distances[distances > 0]
    return 2.0 ** (math.floor(math.log2(beyond.min())) - 1) if len(beyond) else None


def _middle(values: Tensor) -> Tensor:
    """Return `FEWEST_ROWS` values around the median, or the median alone if as many share it."""
    if (values == (median := values.median())).sum() >= FEWEST_ROWS:
        return median[None]
    start = max(0, (len(values) - FEWEST_ROWS) // 2)
    return values.sort().values[start : start + FEWEST_ROWS]


def _common_levels(values: pd.Series, outcomes: Tensor) -> list[str | None]:
    """Return the levels with enough rows. A word's spellings merge unless their outcomes differ."""
    rows = {str(k): v for k, v in values.groupby(values, observed=True).indices.items()}
    words = defaultdict(list)
    for spelling, usual in commonest_spellings({k: len(v) for k, v in rows.items()}).items():
        words[usual].append(spelling)
    counts = Counter[str | None]({None: int(values.isna().sum())})
    for usual, spellings in words.items():
        samples = [rows[each] for each in spellings if len(rows[each]) >= FEWEST_ROWS]
        are_apart = len(samples) > 1 and _means_differ([outcomes.numpy()[each] for each in samples])
        for each in spellings:
            counts[each if are_apart else usual] += len(rows[each])
    return [level for level, n in counts.most_common(MOST_LEVELS) if n >= FEWEST_ROWS]


def _means_differ(samples: list[NDArray[np.float64]]) -> bool:
    from scipy.stats import f_oneway  # slow to import

    with warnings.catch_warnings(action="ignore"):  # of constant outcomes
        return bool((f_oneway(*samples).pvalue < 1e-3 / samples[0].shape[1]).any())


def _fit_input(name: str, values: Tensor, robust: bool) -> Number:
    known = values[~values.isnan()]
    if 0 < len(known) < FEWEST_ROWS:
        return Number(name, gaps=len(known) < len(values), unused="scarce")
    size = known.abs().max().item() if len(known) else 0.0
    if not size or known.max() - known.min() <= ROUNDING * size:
        return replace(Number.fit(name, values, robust), unused="constant")
    if 1e-100 < size < 1e100:
        return Number.fit(name, values, robust)
    unit = Number.fit(name, values / size, robust)  # squares would overflow, or vanish
    if unit.knee:
        return replace(unit, centre=unit.centre * size, knee=unit.knee * size)
    return replace(unit, centre=unit.centre * size, mean=unit.mean * size, scale=unit.scale * size)
