"""How one column becomes a network's inputs. Each is fitted on training rows, and saved as JSON.

A column's raw values are float64, with NaN where they are missing: a number itself, a date's days
since 1970, or the place of a category among its levels.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.errors import warn

HEAVY = 2.0  # a tail is heavy if it makes the sd this many times the robust one
FARTHEST = 100.0  # in standard deviations
ONE_HOT_LEVELS = 24  # the commonest levels, which get an input each
MOST_LEVELS = 50_000  # rarer ones count as unseen
FEWEST_UNSEEN = 20  # rows, for a warning if all have new levels
BITS = {"0": "false", "1": "true"}  # an array of numbers holds a frame's bools so
EFFECT_FOLDS = 10
PERIODS = (1.0, 7.0, 365.2425)  # in days


@dataclass(frozen=True)
class Number:
    """Standardised, after asinh((x - centre) / knee) has drawn in any heavy tail.

    Attributes:
        knee: 0 if there is no such tail.
        gaps: Whether some training rows lack a value. An extra input then says which.
        low: For a target, a natural bound that predictions keep to.
        high: Likewise.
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

    def with_bounds(self, values: Tensor) -> Self:
        """Take as bounds 0, the ends of shares, and any end that many rows lie on."""
        low, high = values.min().item(), values.max().item()
        crowded = [(values == end).sum() >= max(10, len(values) / 50) for end in (low, high)]
        whole = next((w for w in (1.0, 100.0) if low >= 0 and 0.98 * w <= high <= w), None)
        return replace(
            self,
            low=low if crowded[0] else 0.0 if low >= 0 else None,
            high=high if crowded[1] else whole,
        )

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        return as_numbers(values)

    def encode(self, values: Tensor) -> Tensor:
        """Turn shape (n,) into shape (n, width). A missing value reads as the mean."""
        z = ((self._drawn_in(values) - self.mean) / self.scale).clamp(-FARTHEST, FARTHEST)
        return torch.stack([z.nan_to_num(), z.isnan().double()][: self.width], 1)

    def _drawn_in(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.knee).asinh() if self.knee else values - self.centre


@dataclass(frozen=True)
class Date:
    """A trend, which holds still beyond the training dates, and the day's, week's and year's waves.

    Attributes:
        periods: Those that the training dates go round at least twice, and do not all agree on.
    """

    name: str
    first: float
    last: float
    periods: list[float]
    gaps: bool
    kind: str = "date"

    @classmethod
    def fit(cls, name: str, days: Tensor) -> Self:
        known = days[~days.isnan()] if not days.isnan().all() else days.new_zeros(1)
        first, last = known.min().item(), known.max().item()
        periods = [p for p in PERIODS if last - first >= 2 * p and len((known % p).unique()) > 1]
        return cls(name, first, last, periods, bool(days.isnan().any()))

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.gaps

    def parse(self, values: pd.Series) -> NDArray[np.float64]:
        return as_numbers(values)

    def encode(self, days: Tensor) -> Tensor:
        share = ((days - self.first) / (self.last - self.first or 1.0)).clamp(0, 1)
        angles = 2 * math.pi * days[:, None] / days.new_tensor(self.periods)
        parts = [math.sqrt(12) * (share[:, None] - 0.5), angles.sin(), angles.cos()]
        return torch.cat([*parts, days.isnan()[:, None]], 1).nan_to_num()[:, : self.width]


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
        places = [self._place(level) for level in [*given.categories, None]]
        parsed = np.array(places, float)[given.codes.to_numpy()]
        if len(parsed) >= FEWEST_UNSEEN and (parsed == len(self.levels)).all():
            known = next((level for level in self.levels if level is not None), "")
            warn(
                f"None of these {len(parsed):,} rows has a value of {self.name} that training had. "
                f"Check that they are written as they were then, such as {known!r}."
            )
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

    def _place(self, level: str | None) -> int:
        return self._places.get(level, self._places.get(_unpadded(level), len(self.levels)))

    @cached_property
    def _places(self) -> dict[str | None, int]:
        """Codes lose their leading zeros in spreadsheets. One row cannot show NA to be a gap."""
        places = {level: place for place, level in enumerate(self.levels)}
        aliases = {_unpadded(level): place for level, place in reversed(places.items())}
        aliases |= {bit: places[word] for bit, word in BITS.items() if word in places}
        return {"NA": places.get(None, len(places))} | aliases | places

    @cached_property
    def _table(self) -> Tensor:
        hot = torch.cat(
            [torch.eye(len(self.levels), len(self.shares)), torch.tensor([self.shares])]
        )
        if not self.effects:
            return hot
        return torch.cat([hot, torch.tensor([*self.effects, [0.0] * len(self.effects[0])])], 1)


Column = Number | Date | Category
KINDS: dict[str, type[Column]] = {"number": Number, "date": Date, "category": Category}


def fit_column(name: str, values: pd.Series, outcomes: Tensor, robust: bool) -> Column:
    """Fit the encoder that suits the dtype of a column's training rows."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return Category.fit(name, values, outcomes, robust)
    numbers = torch.from_numpy(as_numbers(values))
    return (
        Date.fit(name, numbers) if values.dtype.kind == "M" else Number.fit(name, numbers, robust)
    )


def as_numbers(values: pd.Series) -> NDArray[np.float64]:
    """Return numbers as they are, and dates as days since 1970."""
    if values.dtype.kind == "M":
        values = (values - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1).as_unit("s")
    return values.to_numpy(np.float64, copy=True)


def _unpadded(level: str | None) -> str | None:
    return level.lstrip("0") or "0" if level and level.isdigit() else level
