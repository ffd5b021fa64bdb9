"""Reading the columns of a long table, from a file or a frame, with its times as numbers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cardcp import tables
from cardcp.data.series.clock import Clock, Times, compact_dates, compact_format
from cardcp.errors import CardcpError, suggestion
from cardcp.tables.zones import offsets_in


@dataclass(frozen=True)
class Roles:
    """The names of a long table's columns."""

    id: list[str]
    time: str
    target: list[str]
    known: list[str]

    def __post_init__(self) -> None:
        if not self.target or len(set(self.names)) < len(self.names):
            raise CardcpError(
                f"id, time, target and known name {', '.join(self.names)}. Name a target, and give "
                "each column one role."
            )

    @property
    def names(self) -> list[str]:
        return [*self.id, self.time, *self.target, *self.known]


class LongTable(NamedTuple):
    """A long table as read, with its ids as text. The `clock`'s step may not be fitted yet."""

    reading: tables.Reading
    times: Times
    clock: Clock


@dataclass(frozen=True)
class Source:
    """A data frame, or a file with the `dialect` that the user gave."""

    table: pd.DataFrame | Path
    dialect: tables.Dialect = tables.Dialect()  # noqa: RUF009

    def read_training(self, roles: Roles) -> LongTable:
        """Read training rows, and find out what the times and the covariates are."""
        kinds: dict[str, Any] = dict.fromkeys(roles.id, "identifier")
        kinds |= dict.fromkeys(roles.target, "number")
        reading = self._read(roles.names, kinds)
        if reading.kinds[roles.time] not in ("number", "date"):  # 1, 2, 3 may pass for an id
            is_number = reading.frame[roles.time].astype("string").str.fullmatch(r"-?\d+").any()
            kinds[roles.time] = "number" if is_number else "date"
            reading = self._read(roles.names, kinds)
        for name in (name for name in roles.known if reading.kinds[name] == "identifier"):
            raise CardcpError(
                f"{name} is empty, an identifier or free text. Leave it out of known."
            )
        _check_complete(reading.frame, roles)
        values = reading.frame[roles.time]
        if values.dtype.kind == "f":
            written = compact_format(values.to_numpy())
            clock = Clock("local" if written else "number", written=written)
        else:
            clock = Clock("local", zone=next(iter(reading.dialect.zones_of(roles.time)), None))
        return self._with_times(reading, roles, clock)

    def read_new(
        self, roles: Roles, kinds: Mapping[str, Any], trained: tables.Dialect, clock: Clock
    ) -> LongTable:
        """Read the columns of `kinds` as they were read in training."""
        reading = self._read([*kinds], kinds, trained)
        _check_complete(reading.frame, roles)
        return self._with_times(reading, roles, clock)

    def _with_times(self, reading: tables.Reading, roles: Roles, clock: Clock) -> LongTable:
        values = reading.frame[roles.time].to_numpy()
        if values.dtype.kind == "f":
            if len(odd := values[(values % 1 != 0) | (abs(values) > 2**53)]):
                raise CardcpError(
                    f"{roles.time} holds {odd[0]:g}. Give dates, or whole numbers below 9e15."
                )
            values = compact_dates(values, clock.written).to_numpy() if clock.written else values
        if values.dtype.kind not in "fM" or pd.isna(values).any():
            raise CardcpError(f"{roles.time} must hold dates or whole numbers. Correct it.")
        local = instants = _as_integers(values)
        if clock.zone:  # the local clock repeats an hour each year, and UTC does not
            in_utc = replace(reading.dialect, zones="UTC")
            with warnings.catch_warnings(action="ignore"):  # the first reading has warned already
                again = self._read([roles.time], {roles.time: "date"}, in_utc).frame
            instants = _as_integers(again[roles.time].to_numpy())
            if (instants == local).all():  # they were written without a zone
                instants = _as_integers(clock.localised(values).tz_convert(None).to_numpy())
            # Rows from one season fit several time zones. Take the first that fits these rows.
            utc, zones = instants.view("M8[us]"), reading.dialect.zones_of(roles.time)
            fitting = (zone for zone in zones if (utc + offsets_in(zone, utc) == values).all())
            clock = replace(clock, zone=next(fitting, clock.zone))
        return LongTable(reading, Times(local, instants), clock)

    def _read(
        self, names: list[str], kinds: Mapping[str, Any], trained: tables.Dialect | None = None
    ) -> tables.Reading:
        if isinstance(self.table, pd.DataFrame):
            frame, missing = columns_of(self.table, names), self.dialect.missing
            read = tables.interpret(frame, kinds, trained, missing=missing)

            def named(found: Any) -> dict[str, Any]:  # `interpret` trims the column names
                return {names[[*read.frame].index(name)]: each for name, each in found.items()}

            dialect = replace(read.dialect, zones=named(read.dialect.zones), missing=missing)
            frame = read.frame.set_axis(names, axis=1)
            return tables.Reading(frame, named(read.kinds), named(read.notes), "", dialect)
        if trained is None:
            return tables.read_table(self.table, self.dialect, kinds, named=names, others=False)
        chunks = tables.stream_table(self.table, self.dialect, kinds, [], trained)
        frame = pd.concat([frame for frame, _ in chunks], ignore_index=True)
        return tables.Reading(frame, dict(kinds), {}, "", trained)


def columns_of(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return these columns, or levels of the index. A period becomes its first moment."""
    levels = [name for name in frame.index.names if name in names and name not in frame]
    frame = (frame.reset_index(levels) if levels else frame).rename(columns=str)
    for name in (name for name in names if name not in frame):
        raise CardcpError(f"The frame has no column {name}. {suggestion(name, frame.columns)}")
    for name in (name for name in names if (frame.columns == name).sum() > 1):
        raise CardcpError(f"The frame has several columns named {name}. Keep one of them.")
    periods = [name for name in names if isinstance(frame[name].dtype, pd.PeriodDtype)]
    return frame[names].assign(**{name: frame[name].dt.start_time for name in periods})


def _check_complete(frame: pd.DataFrame, roles: Roles) -> None:
    for name in (*roles.id, roles.time):
        if lacking := frame[name].isna().sum():
            raise CardcpError(f"{lacking:,} row(s) have no {name}. Fill them in, or remove them.")
    if not len(frame):
        raise CardcpError("The table has no rows. Give it some.")


def _as_integers(values: Any) -> Any:
    return values.astype("M8[us]" if values.dtype.kind == "M" else np.int64).view(np.int64)
