"""Choosing each column's decimal mark and date order from its cells, and converting the column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from cardcp.errors import CardcpError
from cardcp.tables.cells import Cells, Evidence
from cardcp.tables.dates import order_evidence, to_dates, to_times
from cardcp.tables.dialect import DECIMALS, Dialect
from cardcp.tables.kinds import Kind
from cardcp.tables.levels import to_levels, to_text
from cardcp.tables.numbers import mark_evidence, to_numbers
from cardcp.tables.spelling import fold

Shown = Mapping[str, Evidence]  # for each convention that a column shows, such as "day first"

_ORDERS = {"day first": True, "month first": False}
_UNCLEAR = {"decimal": ("point or thousands", "comma or thousands"), "dayfirst": ("either first",)}


@dataclass(frozen=True)
class Column:
    """All that is needed to read any cell of a column without looking at the others."""

    kind: Kind
    dialect: Dialect
    evidence: Shown

    def convert(
        self, cells: Cells, zones: dict[str, Sequence[str]], *, training: bool, target: bool = False
    ) -> Any:
        """Return the cells as an array. A date column records its time zones in `zones`."""
        if self.kind == "number":
            return to_numbers(cells, self.dialect)
        if self.kind == "date":
            dates, zones[cells.name] = to_dates(cells, self.dialect.dayfirst, zones.get(cells.name))
            return dates
        if self.kind == "time":
            return to_times(cells)
        if self.kind == "category":
            return to_levels(cells, self.dialect.decimal, training=training, classes=target)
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
        if self.kind == "date" and self.evidence:
            return ["date", "day first" if self.dialect.dayfirst else "month first"]
        if self.kind == "number" and self.evidence and self.dialect.decimal == ",":
            return ["number", "decimal comma"]
        if self.kind == "number" and "comma or thousands" in self.evidence:
            return ["number", "commas between thousands"]
        return ["time of day" if self.kind == "time" else self.kind]


def evidence_of(cells: Cells, kind: Kind) -> Shown:
    """Return what some cells show of their column's conventions."""
    if kind not in ("number", "date") or not len(cells.text):
        return {}
    return mark_evidence(cells) if kind == "number" else order_evidence(cells)


def combined(first: Shown, then: Shown) -> Shown:
    """Return the evidence of two parts of a column."""
    both = {k: e._replace(cells=e.cells + then[k].cells) for k, e in first.items() if k in then}
    return {**then, **first, **both}


def resolve(
    kinds: Mapping[str, Kind], evidence: Mapping[str, Shown], given: Dialect, trained: Dialect
) -> tuple[dict[str, Column], Dialect]:
    """Return how to read each column, and the file's dialect.

    The user's keys come first, then a column's own cells, then the other columns, and last
    the training file.
    """
    shown = {convention for found in evidence.values() for convention in found}
    mark = _first(given.decimal, _agreed(shown, DECIMALS), _usual_mark(shown, given, trained))
    order = _first(given.dayfirst, _agreed(shown, _ORDERS), trained.dayfirst)
    columns = {}
    for name, kind in kinds.items():
        own = replace(
            given,
            decimal=given.decimal or _decimal(evidence[name], mark),
            dayfirst=_dayfirst(evidence[name], order) if given.dayfirst is None else order,
        )
        _check_against_training(own, given, trained, evidence, name)
        columns[name] = Column(kind, own, evidence[name])
    return columns, replace(given, decimal=mark, dayfirst=order)


def _check_against_training(
    own: Dialect, given: Dialect, trained: Dialect, evidence: Mapping[str, Shown], name: str
) -> None:
    """Refuse a file in which a few cells would overturn training's decimal mark or date order.

    A file that really has another convention has another separator too, or shows it in many cells.
    """
    if given.separator not in (None, trained.separator):
        return
    for key, meanings in ("decimal", DECIMALS), ("dayfirst", _ORDERS):
        value, before = getattr(own, key), getattr(trained, key)
        unclear = [evidence[name][each] for each in _UNCLEAR[key] if each in evidence[name]]
        if not unclear or getattr(given, key) is not None or before in (None, value):
            continue
        against = [e for s in evidence.values() for k, e in s.items() if meanings.get(k) == value]
        if against and sum(e.cells for e in against) < max(3, unclear[0].cells / 20):
            raise CardcpError(
                f"{against[0].quote}, which is not written as in training, so it is unclear what "
                f"is meant where {unclear[0].quote}. Correct it, or set data.{key}."
            )


def _usual_mark(shown: set[str], given: Dialect, trained: Dialect) -> str | None:
    """Return the decimal mark of a file whose numbers do not prove it."""
    rarely_has_commas = given.separator in (",", " ", None)
    if rarely_has_commas and "point or thousands" in shown and "comma or thousands" not in shown:
        is_like_trained = given.separator == trained.separator
        return (is_like_trained and trained.decimal) or "."
    return trained.decimal


def _decimal(evidence: Shown, otherwise: str | None) -> str | None:
    if evidence.keys() >= DECIMALS.keys():
        raise CardcpError(
            f"{evidence['point'].quote}, but {evidence['comma'].quote}. Write the column with one "
            "decimal mark, or name it in data.categorical=[…] or data.ignore=[…]."
        )
    mark = _first(_agreed(set(evidence), DECIMALS), otherwise)
    unclear = evidence.get("point or thousands") or evidence.get("comma or thousands")
    if unclear and mark is None:
        raise CardcpError(
            f"{unclear.quote}, where the mark may set off decimals or thousands. "
            "Set data.decimal=point or data.decimal=comma."
        )
    return mark


def _dayfirst(evidence: Shown, otherwise: bool | None) -> bool | None:
    if evidence.keys() >= _ORDERS.keys():
        raise CardcpError(
            f"{evidence['day first'].quote}, but {evidence['month first'].quote}. Write the "
            "dates in one order, or set data.dayfirst, or name the column in data.ignore=[…]."
        )
    order = _first(_agreed(set(evidence), _ORDERS), otherwise)
    if "either first" in evidence and order is None:
        raise CardcpError(
            f"{evidence['either first'].quote}, where the day or the month may come first. "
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
    if (folded := len({*map(fold, levels)})) < len(levels):
        count += f" ({folded:,} but for case and spacing)"
    words = [f"{word} is a level" for word in ("NA", "None") if word in levels]
    return ["category", count, *words]
