"""Times of day, and dates: ISO, day or month first, or with the month's English name.

pandas' `to_datetime` does not do this job. With mixed formats it swaps day and month silently where
the stated order fails, and its century for a two-digit year moves with today's date.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cardcp.errors import CardcpError
from cardcp.tables.cells import Cells, Evidence, cells_of, matches, spell
from cardcp.tables.missing import AMONG_VALUES
from cardcp.tables.zones import Offsets, Times, local_times, offsets_in, possible_zones

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = f"(?:{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR, _ANY_YEAR, _DAY = r"[12]\d{3}", r"(?:\d{4}|\d\d)", r"\d\d?(?:st|nd|rd|th)?"
_SLASHED = rf"\d\d?/\d\d?/{_ANY_YEAR}|\d\d?-\d\d?-{_ANY_YEAR}"
_DOTTED = r"\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR}-(?:0[1-9]|1[0-2])|{_SLASHED}|{_DOTTED}"
    rf"|{_DAY}\.?[- /]?{_NAME}\.?,?[- /]?{_ANY_YEAR}|{_NAME}\.? (?:{_DAY},? \d{{4}}|{_YEAR})"
)
_TIME = (
    r"(?:(?:t|,? +)(\d\d?)[:.](\d\d)(?:[:.](\d\d)(?:[.,](\d+))?)?[ "
    "\u202f"
    r"]?([ap]m)?"
    r" ?(z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?)?"
)
DATE = f"(?i:{_WEEKDAY}({_DATE}){_TIME})"
_PARTS = re.compile(DATE)
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"
CLOCK = r"(?i:([01]?\d|2[0-3])[:.]([0-5]\d)(?:[:.]([0-5]\d)(?:[.,](\d+))?)?" "[ \u202f]?([ap]m)?)"
_MONTH_AND_DAY = r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
DOTTED_DAY = r"(?:{0}\.{1}|{1}\.{0})\.\d\d".format(*_MONTH_AND_DAY)  # 10.11.12 is a time too
_ABOVE_12 = r"(?:1[3-9]|[23]\d)"


def order_evidence(cells: Cells) -> dict[str, Evidence]:
    """Return the evidence for day first, for month first, and for dates that fit either order."""
    cells = cells.only(matches(cells.text, f"(?i:{_WEEKDAY}(?:{_SLASHED}|{_DOTTED}){_TIME})"))
    day = matches(cells.text, rf"\D*{_ABOVE_12}\D.*")
    month = matches(cells.text, rf"\D*\d+\D+{_ABOVE_12}\D.*")
    same = matches(cells.text, "|".join(rf"\D*0?{n}\D+0?{n}\D.*" for n in range(1, 13)))
    dotted = matches(cells.text, r"\D*\d+\..*")
    found = {
        "day first": (day | dotted) & ~month,
        "month first": month & ~day,
        "either first": ~(day | month | same | dotted),
    }
    return cells.evidence(found)


def to_dates(
    cells: Cells, dayfirst: bool | None, zones: Sequence[str] | None
) -> tuple[Times, Sequence[str]]:
    """Return the cells as local times, and the time zones that they may be in.

    New rows are converted to the `zones` of training. For training rows `zones` is None: they keep
    their local time, and the zones are found from their offsets.
    """
    cells = _as_text(cells).without(AMONG_VALUES)
    clocks, offsets = _read(cells.text, bool(dayfirst))
    if np.isnat(clocks).any():
        order = {None: "", True: " with the day first", False: " with the month first"}[dayfirst]
        raise CardcpError(
            f"{cells.quote(np.isnat(clocks))}, which is not a date{order}. Write it as 2024-12-31, "
            "or change data.dayfirst, or list it in data.missing=[…], or name the column in "
            "data.ignore=[…]."
        )
    if cells.zone:
        offsets = offsets_in(cells.zone, clocks)
        clocks = clocks + offsets
    if zones is None:
        if cells.zone and cells.zone[0] not in "+-":
            return cells.spread(clocks, "NaT"), [cells.zone]
        is_utc = len(clocks) and matches(cells.text, "(?i:.*(?:z|utc|gmt))").all()
        return cells.spread(clocks, "NaT"), ["UTC"] if is_utc else possible_zones(clocks, offsets)
    dates = local_times(clocks, offsets, zones)
    if np.isnat(dates).any():
        raise CardcpError(
            f"{cells.quote(np.isnat(dates))}, which is in another time zone than the training "
            "rows. Their offsets do not show whether their zone has summer time. Convert the "
            "times to that zone."
        )
    return cells.spread(dates, "NaT"), zones


def to_times(cells: Cells) -> NDArray[np.timedelta64]:
    """Return times of day as the time since midnight."""
    cells = _as_text(cells).without(AMONG_VALUES)
    coded = cells.text.dictionary_encode()
    distinct = [time_of_day(text) for text in coded.dictionary.to_pylist()]
    dates = np.array(distinct, "datetime64[us]")[coded.indices.to_numpy()]
    if np.isnat(dates).any():
        raise CardcpError(
            f"{cells.quote(np.isnat(dates))}, which is not a time of day. Write it as 23:59 or "
            "23:59:59, or list it in data.missing=[…], or name the column in data.categorical=[…]."
        )
    return cells.spread(dates - np.datetime64(0, "us"), "NaT")


def time_of_day(text: str) -> datetime | None:
    """Return a time of day as a time on 1970-01-01, or None if the text is not one."""
    clock, offset = _parse(f"1970-01-01 {text}", False)
    return clock and clock - (offset or timedelta())


def _read(text: pa.Array, dayfirst: bool) -> tuple[Times, Offsets]:
    """Return each date as it is written, or NaT, and its offset."""
    if matches(text, _ISO).all():
        with suppress(pa.ArrowInvalid):
            clocks = text.cast(pa.timestamp("us")).to_numpy()
            return clocks, np.full(len(text), "NaT", "timedelta64[us]")
    coded = text.dictionary_encode()
    distinct = [_parse(each, dayfirst) for each in coded.dictionary.to_pylist()]
    places = coded.indices.to_numpy()
    return (
        np.array([clock for clock, _ in distinct], "datetime64[us]")[places],
        np.array([offset for _, offset in distinct], "timedelta64[us]")[places],
    )


def _as_text(cells: Cells) -> Cells:
    if not len(cells.stored):
        return cells
    text = cells.spread(cells.text.to_numpy(zero_copy_only=False), list(map(spell, cells.numbers)))
    return cells_of(cells.name, text, cells.lines, cells.unit)


def _parse(text: str, dayfirst: bool) -> tuple[datetime | None, timedelta | None]:
    with suppress(ValueError):
        if re.fullmatch(rf"{_YEAR}|\d{{8}}", text):
            return datetime(int(text[:4]), int(text[4:6] or 1), int(text[6:] or 1)), None
        if quarter := re.fullmatch(rf"({_YEAR})[- ]?[qQ]([1-4])", text):
            return datetime(int(quarter[1]), 3 * int(quarter[2]) - 2, 1), None
        if parts := _PARTS.fullmatch(text):
            date, hour, minute, second, fraction, half, utc, sign, hours, minutes = parts.groups("")
            clock = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour or 0)
            time = clock, int(minute or 0), int(second or 0), int(fraction[:6].ljust(6, "0"))
            offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
            zone = -offset if sign == "-" else offset if sign or utc else None
            return datetime(*_calendar(date, dayfirst), *time), zone
    return None, None


def _calendar(date: str, dayfirst: bool) -> tuple[int, int, int]:
    """Return the year, month and day. Two-digit years are 1969 to 2068, as in POSIX."""
    fields = re.findall(r"\d+", date)
    if name := re.search("|".join(_MONTHS), date.lower()):
        day, year = ["1", *fields][-2:]
        month = str(_MONTHS.index(name[0]) + 1)
    elif len(fields[0]) == 4:
        year, month, day = [*fields, "1"][:3]
    else:
        day, month, year = fields if dayfirst else (fields[1], fields[0], fields[2])
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    return century + int(year), int(month), int(day)
