"""What every format gives the reader: names, and the rows in pieces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from cardcp.errors import CardcpError
from cardcp.tables.cells import Lines, Values, spell, tidy
from cardcp.tables.dialect import Dialect

MAX_COLUMNS = 20_000


class Piece(NamedTuple):
    """Some rows: their places in the file, and the values of the column at a position."""

    lines: Lines
    column: Callable[[int], Values]


@dataclass(frozen=True)
class Request:
    """What is known before a file is opened: keys, the training file, and the names sought."""

    dialect: Dialect
    trained: Dialect = field(default_factory=Dialect)
    names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Source:
    """An opened table.

    Attributes:
        header: The header's cells, which are blank for columns without a name.
        pieces: Reads the rows from the start, as one piece or more.
        dialect: The user's dialect, with what opening the file has settled.
        facts: Phrases for the summary.
        unit: What a piece's `lines` count.
        footer: The lines below the table that were left out, known once the rows are read.
    """

    header: Sequence[str]
    pieces: Callable[[], Iterator[Piece]]
    dialect: Dialect
    facts: Sequence[str]
    unit: str
    footer: list[int] = field(default_factory=list)


def column_names(header: Sequence[Any]) -> list[str]:
    """Return distinct names: x3 for a blank in fourth place, and a.1 for a second a."""
    given = [tidy(spell(cell)) for cell in header]
    reserved, names = set(given), dict[str, None]()
    for place, own in enumerate(given):
        name = stem = own or f"x{place}"
        copies = count(1)
        while name in names or (name != own and name in reserved):
            name = f"{stem}.{next(copies)}"
        names[name] = None
    return list(names)


def piece_rows(width: int) -> int:
    """Return how many rows make a piece, and refuse a table that is too wide."""
    if width > MAX_COLUMNS:
        raise CardcpError(
            f"the table has {width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Keep fewer columns, with one row for each case."
        )
    return min(8192, max(512, 2**20 // max(width, 1)))
