"""What every format gives the reader: names, and the rows in chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from cardcp.errors import CardcpError
from cardcp.tables.cells import Lines, Values, spell, tidy
from cardcp.tables.dialect import Dialect

MAX_COLUMNS = 20_000


class Chunk(NamedTuple):
    """Some rows: their places in the file, and the values of the column at a position."""

    lines: Lines
    column: Callable[[int], Values]


@dataclass(frozen=True)
class Request:
    """What is known before a file is opened.

    Attributes:
        dialect: What the user stated.
        trained: The training file's dialect, for what this file leaves unclear.
        names: The wanted columns' names after `fold`, which show where the header is.
    """

    dialect: Dialect
    trained: Dialect = field(default_factory=Dialect)
    names: frozenset[str] = frozenset()


@dataclass
class Skipped:
    """The lines below the header that are left out: units, a footer, and the first blank ones."""

    units: int | None = None
    footer: list[int] = field(default_factory=list)
    blank: list[int] = field(default_factory=list)

    def add(self, blank: Iterable[int]) -> None:
        self.blank = [*self.blank, *blank][:6]

    def phrases(self, unit: str, *, with_blank: bool) -> Iterator[str]:
        if self.units:
            yield f"{unit} {self.units} holds units, and is left out"
        if self.footer:
            yield f"notes or totals from {unit} {self.footer[0]} on are left out"
        if with_blank and self.blank:
            lines = ", ".join(map(str, self.blank[:5])) + " and more" * (len(self.blank) > 5)
            yield f"blank rows are skipped, and give no row of output ({unit} {lines})"


@dataclass(frozen=True)
class Source:
    """An opened table.

    Attributes:
        header: The header's cells, which are blank for columns without a name.
        chunks: Reads the rows from the start, as one chunk or more.
        dialect: The user's dialect, with what opening the file has resolved.
        facts: Phrases for the summary.
        unit: What a chunk's `lines` count.
        skipped: Known once the rows are read.
    """

    header: Sequence[str]
    chunks: Callable[[], Iterator[Chunk]]
    dialect: Dialect
    facts: Sequence[str]
    unit: str
    skipped: Skipped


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


def chunk_rows(width: int) -> int:
    """Return how many rows make a chunk, and refuse a table that is too wide."""
    if width > MAX_COLUMNS:
        raise CardcpError(
            f"the table has {width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Keep fewer columns, with one row for each case."
        )
    return min(8192, max(512, 2**20 // max(width, 1)))
