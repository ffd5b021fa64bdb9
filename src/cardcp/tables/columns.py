"""Settling each column's conventions from clues in the whole file, and converting it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import pandas as pd

from cardcp.errors import CardcpError
from cardcp.tables.cells import Cells
from cardcp.tables.dates import order_clues, to_dates
from cardcp.tables.dialect import DECIMALS, Dialect
from cardcp.tables.kinds import Kind
from cardcp.tables.levels import level_clues, to_levels, to_text
from cardcp.tables.numbers import mark_clues, to_numbers

Clues = Mapping[str, str]  # what a column shows, and a quotation of a cell that shows it


_ORDERS = {"day first": True, "month first": False}


@dataclass(frozen=True)
class Column:
    """All that is needed to read any cell of a column without looking at the others."""

    kind: Kind
    dialect: Dialect
    clues: Clues

    def convert(self, cells: Cells) -> Any:
        """Return the cells as an array of the column's kind."""
        if self.kind == "number":
            return to_numbers(cells, self.dialect)
        if self.kind == "date":
            return to_dates(cells, self.dialect.dayfirst)
        if self.kind == "category":
            return to_levels(cells, self.dialect.decimal, self.clues)
        return to_text(cells)

    def note(self, values: Any) -> str:
        """Return a few words on how the converted values were understood."""
        missing = int(pd.isna(values).sum())
        if missing == len(values):
            return "empty"
        counted = [f"{missing:,} missing"] if missing and self.kind != "identifier" else []
        return ", ".join(self._described(values) + counted)

    def _described(self, values: Any) -> list[str]:
        if self.kind == "category":
            return _describe_levels(list(values.categories))
        if self.kind == "identifier":
            return ["identifier or free text"]
        if self.kind == "date" and self.clues:
            return ["date", "day first" if self.dialect.dayfirst else "month first"]
        if self.kind == "number" and self.clues and self.dialect.decimal == ",":
            return ["number", "decimal comma"]
        if self.kind == "number" and "comma or thousands" in self.clues:
            return ["number", "commas between thousands"]
        return [self.kind]


def clues_of(cells: Cells, kind: Kind) -> Clues:
    """Return what some cells show of their column's conventions."""
    if kind == "category":
        return level_clues(cells)
    if kind == "identifier" or not len(cells.text):
        return {}
    return mark_clues(cells) if kind == "number" else order_clues(cells)


def settle(
    kinds: Mapping[str, Kind], clues: Mapping[str, Clues], given: Dialect, trained: Dialect
) -> tuple[dict[str, Column], Dialect]:
    """Return how to read each column, and the file's dialect.

    The user's word comes first, then a column's own cells, then the other columns, and last
    the training file.
    """
    shown = {clue for found in clues.values() for clue in found}
    mark = _first(given.decimal, _agreed(shown, DECIMALS), _usual_mark(shown, given, trained))
    order = _first(given.dayfirst, _agreed(shown, _ORDERS), trained.dayfirst)
    columns = {}
    for name, kind in kinds.items():
        own = replace(
            given,
            decimal=given.decimal or _decimal(clues[name], mark),
            dayfirst=_dayfirst(clues[name], order) if given.dayfirst is None else order,
        )
        columns[name] = Column(kind, own, clues[name])
    return columns, replace(given, decimal=mark, dayfirst=order)


def _usual_mark(shown: set[str], given: Dialect, trained: Dialect) -> str | None:
    """Return the decimal mark of a file whose numbers do not prove it."""
    rarely_has_commas = given.separator in (",", " ", None)
    if rarely_has_commas and "point or thousands" in shown and "comma or thousands" not in shown:
        is_like_trained = given.separator == trained.separator
        return (is_like_trained and trained.decimal) or "."
    return trained.decimal


def _decimal(clues: Clues, otherwise: str | None) -> str | None:
    if clues.keys() >= DECIMALS.keys():
        raise CardcpError(
            f"{clues['point']}, but {clues['comma']}. Write the column with one decimal mark, "
            "or name it in data.categorical=[…] or data.ignore=[…]."
        )
    mark = _first(_agreed(set(clues), DECIMALS), otherwise)
    unclear = clues.get("point or thousands") or clues.get("comma or thousands")
    if unclear and mark is None:
        raise CardcpError(
            f"{unclear}, where the mark may set off decimals or thousands. "
            "Set data.decimal=point or data.decimal=comma."
        )
    return mark


def _dayfirst(clues: Clues, otherwise: bool | None) -> bool | None:
    if clues.keys() >= _ORDERS.keys():
        raise CardcpError(
            f"{clues['day first']}, but {clues['month first']}. Write the dates in one order, "
            "or set data.dayfirst, or name the column in data.ignore=[…]."
        )
    order = _first(_agreed(set(clues), _ORDERS), otherwise)
    if "either first" in clues and order is None:
        raise CardcpError(
            f"{clues['either first']}, where the day or the month may come first. "
            "Set data.dayfirst=true or data.dayfirst=false."
        )
    return order


def _agreed(shown: set[str], meanings: Mapping[str, Any]) -> Any:
    found = shown & meanings.keys()
    return meanings[found.pop()] if len(found) == 1 else None


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _describe_levels(levels: list[str]) -> list[str]:
    if set(levels) <= {"true", "false"}:
        return ["true/false"]
    count = "1 level" if len(levels) == 1 else f"{len(levels):,} levels"
    words = [f"{word} is a level" for word in ("NA", "None") if word in levels]
    return ["category", count, *words, *_lookalikes(levels)]


def _lookalikes(levels: list[str]) -> list[str]:
    """Point out the first two levels that may be one, typed in two ways."""
    seen: dict[str, str] = {}
    for level in levels:
        first = seen.setdefault(normalize("NFKC", level).casefold().rstrip("."), level)
        if first != level:
            return [f"{first!r} and {level!r} are two levels"]
    return []
