"""How a file spells its table: what the user may state, and what is otherwise guessed."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cardcp.errors import CardcpError, check_choice

SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMALS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Dialect:
    """The keys `data.separator`, `data.decimal` and so on. None means: guess.

    Attributes:
        separator: One character, or its name: comma, semicolon, tab, space or pipe.
        decimal: The decimal mark, or its name: point or comma.
        encoding: Any text encoding that Python knows.
        header: Whether a row names the columns, or the number of its line, from 1.
        sheet: The name of a workbook's sheet, or its number, from 1.
        dayfirst: Whether 01/02/2024 is in February.
        missing: Spellings of a missing value, besides the usual ones.
        zones: Not a key, but what training found: the time zones that each column of dates may
            be in. A single name, such as UTC, is the zone in which every column is read.
    """

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | int | None = None
    sheet: str | int | None = None
    dayfirst: bool | None = None
    missing: Sequence[str] | None = None
    zones: Mapping[str, Sequence[str]] | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "separator", _separator(self.separator))
        object.__setattr__(self, "decimal", _named("decimal", self.decimal, DECIMALS))
        object.__setattr__(self, "missing", _spellings(self.missing))
        if not _is_encoding(self.encoding):
            raise _wrong("encoding", self.encoding, "a text encoding, such as utf-8 or cp1252")
        if not isinstance(self.header, bool | None) and not _is_ordinal(self.header):
            raise _wrong("header", self.header, "true, false or the header's line number, from 1")
        if not isinstance(self.sheet, str | None) and not _is_ordinal(self.sheet):
            raise _wrong("sheet", self.sheet, "a sheet's name, or its number, from 1")
        if not isinstance(self.dayfirst, bool | None):
            raise _wrong("dayfirst", self.dayfirst, "true or false")

    def zones_of(self, name: str) -> Sequence[str]:
        """Return the time zones that a column of dates may be in."""
        return [self.zones] if isinstance(self.zones, str) else (self.zones or {}).get(name, [])


def _separator(value: Any) -> str | None:
    if isinstance(value, str) and len(value) == 1 and not value.isalnum() and value not in '"\r\n':
        return value
    return _named("separator", "tab" if value == r"\t" else value, SEPARATORS)


def _named(key: str, value: Any, marks: Mapping[str, str]) -> str | None:
    if value is None or value in marks.values():
        return value
    return marks[check_choice(f"data.{key}", value, marks)]


def _spellings(value: Any) -> list[str] | None:
    if value is None:
        return None
    items = [value] if isinstance(value, str) or not isinstance(value, Sequence) else value
    if not all(isinstance(item, str | int | float) for item in items):
        raise _wrong("missing", value, "a list of spellings, such as [unknown,-999]")
    return [str(item).strip() for item in items]


def _is_encoding(value: Any) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if value is None else value)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_ordinal(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _wrong(key: str, value: Any, remedy: str) -> CardcpError:
    return CardcpError(f"data.{key} is {value!r}. Set it to {remedy}.")
