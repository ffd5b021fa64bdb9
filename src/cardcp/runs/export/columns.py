"""A table's columns as inputs of a graph: numbers, seconds and text, read as Python reads them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp import tables
from cardcp.data.columns import Category, Column, Date, as_numbers
from cardcp.runs.export.served import NEW_WORD, Lookup

DAY = 86_400  # seconds
NAT = -(2.0**63)  # what NumPy makes of a missing date, when it is cast to a number
ODD = 0.1  # the share of the example rows that have a gap, a new word or a far value


@dataclass(frozen=True)
class Reader:
    """Makes a graph read cells as a model's `dialect` does, with its codes for missing values."""

    dialect: tables.Dialect

    def frame(self, cells: Mapping[str, Any], kinds: Mapping[str, Any]) -> pd.DataFrame:
        """Read columns that are in the form of the ONNX inputs, as Python reads a table."""
        return tables.interpret(as_frame(cells, kinds), kinds, self.dialect).frame

    def levels(self, column: Category, source: str, *, as_text: bool = True) -> Lookup:
        def read(cells: list[Any]) -> NDArray[np.float64]:
            return column.parse(self.frame({"a": cells}, {"a": "category"})["a"])

        return self.lookup(source, column.levels, read, "text" if as_text else "number")

    def lookup(self, source: str, known: Sequence[Any], read: Any, kind: str) -> Lookup:
        """Ask `read` for the codes of the `known` words, and of those that stand for a gap."""
        words = [*known, *(self.dialect.missing or ())]
        if kind == "text":
            return Lookup.of_words(source, words, read, len(known))
        tried = [*sorted(set(numbers_of(words, kind))), np.nan]
        return Lookup(source, dict(zip(tried, map(int, read(tried)), strict=True)), len(known))

    def raw(self, values: Tensor, columns: Sequence[Column]) -> Tensor:
        """Return raw values, given the columns' numbers, seconds or codes on the last axis."""
        for kind in sorted({"number", "date"} & {column.kind for column in columns}):
            is_kind = torch.tensor([column.kind == kind for column in columns])
            for code in numbers_of(self.dialect.missing or (), kind) + [NAT] * (kind == "date"):
                values = values.masked_fill((values == code) & is_kind, math.nan)
        units = torch.tensor([DAY if isinstance(c, Date) else 1 for c in columns]).double()
        return values / units if (units > 1).any() else values


def as_frame(cells: Mapping[str, Any], kinds: Mapping[str, Any]) -> pd.DataFrame:
    """Return a frame in which seconds are dates or times of day."""

    def typed(name: str) -> Any:
        if kinds[name] not in ("date", "time"):
            return cells[name]
        since = pd.to_timedelta(np.round(np.asarray(cells[name]) * 1e6), "us").as_unit("us")
        dates = since + pd.Timestamp(0).as_unit("s")
        return dates if kinds[name] == "date" else dates.time

    return pd.DataFrame({name: typed(name) for name in kinds})


def numbers_of(words: Sequence[str | None], kind: str = "number") -> list[float]:
    """Parse words as numbers, or as dates or times in seconds. Skip those that do not parse."""
    found = []
    for word in filter(None, words):
        with suppress(ValueError):
            if kind in ("date", "time"):
                own = pd.Timestamp(word) if kind == "date" else pd.Timedelta(word)
                found.append(round(as_numbers(pd.Series([own]))[0] * DAY, 5))
            else:
                found.append(float({"false": 0, "true": 1}.get(word, word)))
    return [number for number in found if math.isfinite(number)]


def example_cells(
    column: Column, odd: NDArray[np.bool_], random: np.random.Generator
) -> NDArray[Any]:
    """Draw cells like the training rows'. The `odd` ones are gaps, new words or far values."""
    n, is_gap = len(odd), odd & (random.random(len(odd)) < 0.5)
    if isinstance(column, Category):
        words = random.choice(np.array([level or "" for level in column.levels] or [""], object), n)
        return np.where(is_gap, "", np.where(odd, NEW_WORD, words))
    if isinstance(column, Date):
        days = column.first + (column.last - column.first) * random.random(n)
        days = days + 1000 * odd if column.kind == "date" else days % 1
        return np.where(is_gap, np.nan, np.floor(DAY * days))
    own = column.mean + column.scale * random.normal(0, np.where(odd, 8, 0.7))
    own = column.knee * np.sinh(own.clip(-30, 30)) if column.knee else own
    is_fixed = column.unused == "constant" and ~odd
    return np.where(is_gap, np.nan, column.centre + np.where(is_fixed, 0, own))
