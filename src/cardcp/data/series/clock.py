"""The step between a series' times, the times that follow, and the calendar's inputs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

Ticks = NDArray[np.int64]

DAY = 86_400_000_000  # microseconds
CYCLES = (1.0, 7.0, 365.2425)  # in days
COMPACT = {"%Y%m%d": 8, "%Y%m": 6}  # dates that are written as whole numbers, and their digits
MONTH_DAYS = {
    "last": pd.offsets.MonthEnd(),
    "first": pd.offsets.MonthBegin(),
    "last business": pd.offsets.BMonthEnd(),
    "first business": pd.offsets.BMonthBegin(),
}


class Times(NamedTuple):
    """Times as integers: step numbers, or microseconds since 1970 in local time and in UTC."""

    local: Ticks
    instants: Ticks

    def take(self, rows: Any) -> "Times":
        return Times(self.local[rows], self.instants[rows])


@dataclass(frozen=True)
class Clock:
    """The step between the times of a series, which is `size` times a `unit`.

    Attributes:
        unit: `number`, `month`, `business day`, or a microsecond of `local` time or of UTC
            (`instant`). Through a clock change, days are even in local time, and hours in UTC.
        zone: The time zone, if the times have one.
        month_day: Which of `MONTH_DAYS` every date is, if any.
        written: The format of dates that are written as whole numbers.
    """

    unit: str = "number"
    size: int = 1
    zone: str | None = None
    month_day: str | None = None
    written: str | None = None

    def fitted(self, times: Times, follows: NDArray[np.bool_]) -> "Clock":
        """Return the clock of the commonest step between sorted rows.

        `follows`, shape (n - 1,), says whether the next row is of the same series.
        """

        def with_unit(unit: str) -> "Clock":
            steps = np.diff(replace(self, unit=unit).ticks(times))[follows]
            sizes, counts = np.unique(steps[steps > 0], return_counts=True)
            return replace(self, unit=unit, size=int(sizes[counts.argmax()]) if len(sizes) else 1)

        if self.unit == "number":
            return with_unit("number")
        local, instant = with_unit("local"), with_unit("instant")
        is_local, is_instant = local._fits(times, follows), instant._fits(times, follows)
        dates = pd.DatetimeIndex(times.local.view("M8[us]"))
        in_weeks = is_local and local.size % (7 * DAY) == 0 and dates.day.nunique() > 1
        if local.size >= 28 * DAY and not in_weeks:
            days = dates.unique()
            fitting = (name for name, day in MONTH_DAYS.items() if all(map(day.is_on_offset, days)))
            return replace(with_unit("month"), month_day=next(fitting, None))
        if local.size == DAY and dates.day_of_week.max() < 5 and dates.nunique() > 5:
            return with_unit("business day")
        if local.size >= DAY:
            return local if is_local or not is_instant else instant
        return instant if is_instant or not is_local else local

    def settled(self, times: Times, follows: NDArray[np.bool_]) -> "Clock":
        """Swap the units `local` and `instant` if new rows fit only the other one.

        Training rows that span no change to or from summer time fit both.
        """
        if self.unit not in ("local", "instant") or self._fits(times, follows):
            return self
        other = replace(self, unit="local" if self.unit == "instant" else "instant")
        return other if other._fits(times, follows) else self

    def _fits(self, times: Times, follows: NDArray[np.bool_]) -> bool:
        steps = np.diff(self.ticks(times))[follows]
        return bool(((steps % self.size == 0) & (steps > 0)).all())

    @property
    def dated(self) -> bool:
        return self.unit != "number"

    @property
    def days(self) -> float:
        """The approximate length of a step in days, if the times are dates."""
        return self.size * {"month": CYCLES[2] / 12, "business day": 1.4}.get(self.unit, 1 / DAY)

    @property
    def season(self) -> int:
        """The steps in the shortest of an hour, a day, a week and a year that has 2 to 366.

        The hour counts only for steps under five minutes. With no such cycle the season is 1.
        """
        cycles = (1 / 24, *CYCLES) if self.days < 1 / 288 else CYCLES
        return next((n for days in cycles if 2 <= (n := round(days / self.days)) <= 366), 1)

    def __str__(self) -> str:
        if self.unit in ("local", "instant"):
            return str(pd.Timedelta(self.size, "us").to_pytimedelta()).removesuffix(", 0:00:00")
        return f"{self.size} {self.unit}{'s' * (self.size > 1)}" if self.dated else str(self.size)

    def ticks(self, times: Times) -> Ticks:
        """Return each time as a count of units. As business days, a weekend counts as Friday."""
        dates = times.local.view("M8[us]")
        if self.unit == "month":
            return dates.astype("M8[M]").view(np.int64)
        if self.unit == "business day":
            return np.busday_count("1900-01-01", dates.astype("M8[D]") + 1)
        return times.instants if self.unit == "instant" else times.local

    def later(self, times: Times, steps: Ticks) -> "pd.Index[Any]":
        """Return each time moved forward by its number of `steps`."""
        units, dates = steps * self.size, times.local.view("M8[us]")
        if not self.dated:
            return pd.Index(times.local + units)
        if self.unit == "instant":
            found = pd.DatetimeIndex((times.instants + units).view("M8[us]"))
            return found.tz_localize("UTC").tz_convert(self.zone) if self.zone else found
        days = dates.astype("M8[D]")
        if self.unit == "month":
            months = days.astype("M8[M]")
            day = np.timedelta64(31, "D") if "last" in (self.month_day or "") else days - months
            moved = np.minimum(months + units + day, months + units + 1 - np.timedelta64(1, "D"))
            if self.month_day == "first business":
                moved = np.busday_offset(months + units, 0, "forward")
            elif self.month_day == "last business":
                moved = np.busday_offset(moved, 0, "backward")
            return self.localised(moved + (dates - days))
        if self.unit == "business day":
            return self.localised(np.busday_offset(days, units, "backward") + (dates - days))
        return self.localised((times.local + units).view("M8[us]"))

    def localised(self, dates: Any) -> pd.DatetimeIndex:
        """Attach the time zone. An hour that a clock change repeats is taken as the later one."""
        standard = np.zeros(len(dates), bool)
        return pd.DatetimeIndex(dates).tz_localize(self.zone, standard, "shift_forward")

    def shown(self, times: "pd.Index[Any]") -> "pd.Index[Any]":
        """Return times as the table writes them."""
        if self.written is None:
            return times
        return pd.DatetimeIndex(times).strftime(self.written).astype("int64")


def in_days(times: "pd.Index[Any]") -> NDArray[np.float64]:
    """Return dates as days since 1970 on the local clock, and numbers as they are."""
    if not isinstance(times, pd.DatetimeIndex):
        return times.to_numpy(np.float64)
    return times.tz_localize(None).as_unit("us").to_numpy().view(np.int64) / DAY


def calendar(days: Tensor, cycles: list[float]) -> Tensor:
    """Return each cycle's sine and cosine, and with the week's a flag for Saturday and Sunday."""
    angles, weekday = 2 * np.pi * days[:, None] / days.new_tensor(cycles), (days.floor() + 3) % 7
    weekend = [2.0 * (weekday[:, None] == days.new_tensor([5, 6]))] * (CYCLES[1] in cycles)
    return torch.cat([angles.sin().float(), angles.cos().float(), *weekend], 1)


def compact_format(numbers: NDArray[np.float64]) -> str | None:
    """Return the format of whole numbers that are all dates, such as 20241231 or 202412."""
    for form, digits in COMPACT.items():
        if 19 * 10 ** (digits - 2) <= numbers.min() and numbers.max() < 22 * 10 ** (digits - 2):
            return form if compact_dates(np.unique(numbers), form).notna().all() else None
    return None


def compact_dates(numbers: NDArray[np.float64], form: str) -> pd.DatetimeIndex:
    return pd.to_datetime(numbers.astype(np.int64).astype(str), format=form, errors="coerce")
