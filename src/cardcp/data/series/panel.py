"""Many series on a regular grid, end to end in one array. A step that has no row is a gap."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.data.series.clock import Clock, Ticks, Times
from cardcp.data.series.reading import LongTable, Roles
from cardcp.errors import CardcpError
from cardcp.randomness import derive_seed

# A series has a step of its own, and is refused, if this many equal gaps follow each other, or if
# it has half as many and no other step.
EVEN_RUN = 16
OUT_OF_STEP = 0.1  # the share of series that may end before or after the others
MOST_STEPS_PER_ROW, SMALL_GRID = 100, 10**6  # a grid that exceeds both is refused as too sparse


@dataclass(frozen=True)
class Panel:
    """S series, sorted by name, in arrays of T places: each series' steps and one more horizon.

    Attributes:
        names: The id columns as text, with a row for each series. Its index holds the number of
            the series' first row in the table.
        keys: A hash of each name, shape (S,).
        first: Each series' first time, as a count of the clock's steps.
        starts: The place of each series' first step in the arrays.
        lengths: Each series' number of steps before the origin of its next forecast.
        values: The targets, shape (T, d), with NaN for a gap.
        covariates: The known columns, T rows.
        given: Which places have a row in the table, shape (T,).
        rows: The series and the step of each of the table's rows, shape (2, n).
    """

    clock: Clock
    horizon: int
    names: pd.DataFrame
    keys: Tensor
    first: Tensor
    starts: Tensor
    lengths: Tensor
    times: "pd.Index[Any]"
    values: Tensor
    covariates: pd.DataFrame
    given: Tensor
    rows: Tensor

    @classmethod
    def of(
        cls, long: LongTable, roles: Roles, horizon: int, *, fit: bool, future: LongTable | None
    ) -> Self:
        """Sort the rows, and refuse times that lie on no one grid.

        A series ends with its last row. But if no `future` is given, and its last `horizon` or more
        rows have no target, it ends before those rows, which supply its known columns.

        Args:
            fit: Whether to fit the clock's step to these rows, or keep that of training.
        """
        frame, times, n = long.reading.frame, long.times, len(long.reading.frame)
        if future is not None:
            frame = pd.concat([frame, future.reading.frame], ignore_index=True)
            times = Times(*map(np.concatenate, zip(times, future.times, strict=True)))
        series = (
            frame.groupby(roles.id).ngroup().to_numpy() if roles.id else np.zeros(len(frame), int)
        )
        # Sort by series and time. Keep a row of `future` only if it is later than its history.
        last = np.full(series.max() + 1, np.iinfo(np.int64).min)
        np.maximum.at(last, series[:n], times.instants[:n])
        rows = np.lexsort((times.instants, series))
        is_new = (times.instants > last[series]) & np.isin(series, series[:n])
        rows = rows[(rows < n) | is_new[rows]]
        series, times = np.unique(series[rows], return_inverse=True)[1], times.take(rows)
        heads = np.flatnonzero(np.diff(series, prepend=-1))
        names = frame[roles.id].iloc[np.minimum.reduceat(rows, heads)]
        clock = (long.clock.fitted if fit else long.clock.settled)(times, np.diff(series) == 0)
        index = _indices(clock, names, series, times)

        y, steps = frame[roles.target].to_numpy(np.float64)[rows], index - index[heads][series]
        check_size("The target", torch.from_numpy(y).nan_to_num())
        lengths = np.maximum.reduceat(np.where(rows < n, steps + 1, 0), heads)
        observed = np.maximum.reduceat(np.where(np.isnan(y).all(1), 0, steps + 1), heads)
        if future is None:
            lengths = np.where(lengths - observed >= horizon, observed, lengths)
        # Give each series its steps and one more horizon, and put the rows in their places.
        sizes, kept = lengths + horizon, steps < (lengths + horizon)[series]
        starts, owners = sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), sizes)
        own_steps = np.arange(len(owners)) - starts[owners]
        places = (starts[series] + steps)[kept]
        values = np.full((len(owners), y.shape[1]), np.nan)
        values[places] = y[kept]
        latest = np.maximum.reduceat(np.where(rows < n, np.arange(len(rows)), 0), heads)[owners]
        keys = [derive_seed(*name) for name in names.to_numpy().tolist()]
        return cls(
            clock,
            horizon,
            names,
            torch.tensor(keys),
            torch.from_numpy(index[heads]),
            torch.from_numpy(starts),
            torch.from_numpy(lengths),
            clock.later(times.take(latest), own_steps - steps[latest]),
            torch.from_numpy(values),
            frame[roles.known].iloc[rows[kept]].set_axis(places).reindex(range(len(owners))),
            torch.from_numpy(np.bincount(places, minlength=len(owners)) > 0),
            torch.from_numpy(np.stack([series, steps])[:, rows.argsort()[:n]]),
        )

    @cached_property
    def shares_clock(self) -> bool:
        """Whether a time means the same moment in every series.

        Dates do. Step numbers do not if all series start at the same one and many end early.
        """
        if self.clock.dated or len(self.first.unique()) > 1:
            return True
        return bool((self.lengths < self._now - self.first).double().mean() <= OUT_OF_STEP)

    @cached_property
    def ends(self) -> Tensor:
        """The steps from each series' start to `_now`, or with no shared clock to its own end."""
        return self._now - self.first if self.shares_clock else self.lengths

    @property
    def _now(self) -> Tensor:
        """The step at which the series end, ignoring the tenth of them that end latest."""
        ends = (self.first + self.lengths).sort(descending=True).values
        return ends[int(OUT_OF_STEP * len(ends))]

    def has_values(self, series: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        """Return whether each target has a value from step `start` to before `stop`: (n, d)."""
        start, stop = (
            self.starts[series] + step.clamp(min=0).minimum(self.lengths[series])
            for step in (start, stop)
        )
        return self._counts[stop] > self._counts[start]

    def rows_before(self, stop: Tensor) -> NDArray[np.bool_]:
        """Return which of the table's rows come before their series' step in `stop`, shape (S,)."""
        return (self.rows[1] < stop[self.rows[0]]).numpy()

    def name(self, series: int) -> str:
        return _name(self.names, series)

    def time(self, series: int, step: int) -> str:
        return _text(self.clock, self.times[[int(self.starts[series]) + step]])

    @cached_property
    def _counts(self) -> Tensor:
        counts = (~self.values.isnan()).cumsum(0, dtype=torch.int32)
        return torch.cat([torch.zeros_like(counts[:1]), counts])


def _indices(clock: Clock, names: pd.DataFrame, series: Ticks, times: Times) -> Ticks:
    """Return each sorted row's time as a count of the clock's steps, or refuse irregular times."""

    def refuse(rows: Any, fault: str) -> None:
        for row in np.flatnonzero(rows)[:1]:
            pair = times.take([row, row + 1])
            shown = Clock("instant" if clock.dated else "number", 1, clock.zone)
            before, at = (_text(clock, shown.later(pair, np.zeros(2, int))[[i]]) for i in (0, 1))
            name = _name(names, series[row])
            raise CardcpError(f"{name[0].upper()}{name[1:]} {fault.format(before, at, clock)}")

    ticks, follows = clock.ticks(times), np.diff(series) == 0
    steps, rest = np.divmod(np.diff(ticks), clock.size)
    refuse(
        follows & (np.diff(times.instants) == 0),
        "has two rows at {1}. Keep one of them. If they are of different series, name the columns "
        "that tell those apart as the id. If a clock change repeats that hour, give the time zone.",
    )
    mixed = "has mixed steps: it goes from {0} to {1}, and the usual step is {2}. Resample to one."
    refuse(follows & ((rest != 0) | (steps == 0)), mixed)
    runs = np.cumsum((np.diff(steps, prepend=0) != 0) | ~follows | ~np.roll(follows, 1))
    length = np.bincount(runs)[runs]
    is_whole = (length == np.bincount(series)[series[1:]] - 1) & (2 * length >= EVEN_RUN)
    refuse(follows & (steps > 1) & ((length >= EVEN_RUN) | is_whole), mixed)
    gaps = np.where(follows, steps, 0)
    if gaps.sum(dtype=float) > max(SMALL_GRID, MOST_STEPS_PER_ROW * len(series)):
        refuse(
            gaps == gaps.max(),
            "jumps from {0} to {1}, at a step of {2}, so nearly all its steps are gaps. Correct "
            "that time, or resample to a longer step.",
        )
    return ticks // clock.size


def _name(names: pd.DataFrame, series: int) -> str:
    return f"the series {', '.join(names.iloc[series])}".strip()


def _text(clock: Clock, one: "pd.Index[Any]") -> str:
    return str(clock.shown(one)[0]).removesuffix(" 00:00:00")
