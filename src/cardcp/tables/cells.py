"""A column's raw cells, in one form for files, sheets and data frames."""

import datetime
import math
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Lines = NDArray[np.int64]
Values: TypeAlias = pa.Array | NDArray[np.object_]

TEXT = pa.large_string()
_SPACES = "\0 \t\r\n\v\f\u00a0\u2009\u200b\u200e\u200f\u202f\u3000\ufeff"
EXACT = 2**53  # a float holds every whole number below this


class Evidence(NamedTuple):
    """The first cell that shows a decimal mark or a date order, quoted, and how many show it."""

    quote: str
    cells: int


@dataclass(frozen=True)
class Cells:
    """Each of n cells is text, or a stored number, or blank. Dates and booleans are text.

    Attributes:
        name: The column's name.
        lines: Where each cell is in its file, shape (n,).
        unit: What `lines` counts: "line" or "row".
        numbers: The stored numbers, and NaN for other cells, shape (n,).
        written: Which cells are text, shape (n,).
        text: Those cells alone, without surrounding spaces.
        zone: The time zone of stored dates that have one. Their text is in UTC.
    """

    name: str
    lines: Lines
    unit: str
    numbers: Floats
    written: Mask
    text: pa.Array
    zone: str | None = None

    @property
    def stored(self) -> Floats:
        return self.numbers[~np.isnan(self.numbers)]

    @property
    def count(self) -> int:
        """The number of cells that are not blank."""
        return len(self.text) + len(self.stored)

    def only(self, chosen: Mask) -> "Cells":
        """Return a copy in which the cells of `text` that are not `chosen` are blank."""
        if chosen.all():
            return self
        return replace(self, written=self.spread(chosen, False), text=self.text.filter(chosen))

    def without(self, spellings: Collection[str]) -> "Cells":
        """Return the cells with these spellings blank."""
        if not spellings or not len(self.text):
            return self
        return self.only(~to_mask(pc.is_in(self.text, pa.array(spellings, TEXT))))

    def spread(self, values: NDArray[Any], others: Any) -> NDArray[Any]:
        """Return one value a cell: `values` for the text, and `others` for the rest."""
        result = np.full(len(self.lines), others, values.dtype)
        result[self.written] = values
        return result

    def quote(self, chosen: Mask) -> str:
        """Return the start of a message about the first chosen cell of `text`."""
        first = int(chosen.argmax())
        return self.quote_row(np.flatnonzero(self.written)[first], self.text[first].as_py())

    def evidence(self, found: Mapping[str, Mask]) -> dict[str, Evidence]:
        """Return the `Evidence` for each convention whose mask over `text` has a true entry."""
        return {k: Evidence(self.quote(m), int(m.sum())) for k, m in found.items() if m.any()}

    def quote_row(self, row: int, value: str) -> str:
        shown = value if len(value) <= 60 else f"{value[:60]}…"
        return f"column {self.name!r} has {shown!r} on {self.unit} {self.lines[row]}"


def cells_of(name: str, values: Values, lines: Lines, unit: str) -> Cells:
    """Return the cells of an Arrow array of any type, or of an array of Python objects."""
    numbers, text = _split_objects(values) if isinstance(values, np.ndarray) else _split(values)
    if text is None:
        return Cells(name, lines, unit, numbers, np.zeros(len(lines), bool), pa.array([], TEXT))
    text = pc.utf8_trim(text.cast(TEXT), _SPACES)
    written = to_mask(pc.not_equal(text, ""))
    zone = None if isinstance(values, np.ndarray) else getattr(values.type, "tz", None)
    return Cells(name, lines, unit, numbers, written, text.filter(written), zone)


def join(parts: Sequence[Cells]) -> Cells:
    """Return the parts of one column, end to end."""
    return replace(
        parts[0],
        lines=np.concatenate([part.lines for part in parts]),
        numbers=np.concatenate([part.numbers for part in parts]),
        written=np.concatenate([part.written for part in parts]),
        text=pa.concat_arrays([part.text for part in parts]),
    )


def values_of(series: "pd.Series[Any]") -> Values:
    """Return a series as `cells_of` takes it."""
    if series.dtype != object:
        try:
            array = pa.array(series)
        except (pa.ArrowException, TypeError):
            pass  # sparse, or categories of mixed types
        else:
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            if not isinstance(kind, pa.BaseExtensionType):  # periods and intervals
                return array
    if isinstance(series.dtype, pd.CategoricalDtype):
        return np.append(series.cat.categories.to_numpy(object), [None])[series.cat.codes]
    return series.to_numpy(object)


def matches(text: pa.Array, pattern: str) -> Mask:
    """Return which strings match a regular expression from end to end."""
    if not len(text):
        return np.zeros(0, bool)
    return to_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def to_mask(flags: pa.Array) -> Mask:
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def spell(value: Any) -> str:
    """Return a value as text: 1.0 is "1", midnight is its date, and a missing value is ""."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else repr(float(value) + 0.0).removesuffix(".0")
    if isinstance(value, np.datetime64):
        return spell(pd.Timestamp(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def tidy(text: str) -> str:
    """Return text trimmed, in Unicode's NFC form, and with plain spaces and line ends."""
    text = text.strip(_SPACES).replace("\r\n", "\n").replace("\u00a0", " ")
    return unicodedata.normalize("NFC", text)


def _split(array: pa.Array) -> tuple[Floats, pa.Array | None]:
    """Return the stored numbers, and the text if there is any."""
    kind, types = array.type, pa.types
    blank = np.broadcast_to(np.nan, len(array))
    if types.is_dictionary(kind):
        return _split(array.dictionary_decode())
    if types.is_string(kind) or types.is_large_string(kind) or types.is_boolean(kind):
        return blank, array
    if types.is_timestamp(kind):
        text = array.cast(pa.timestamp("us"), safe=False).cast(TEXT)
        return blank, pc.replace_substring_regex(text, r"( 00:00:00)?\.000000$", "")
    if types.is_floating(kind) or types.is_integer(kind):
        numbers = array.to_numpy(zero_copy_only=False).astype(np.float64)
        is_exact = types.is_floating(kind) or not (np.abs(numbers) >= EXACT).any()
        return (numbers, None) if is_exact else (blank, array)
    return _split_objects(array.to_pylist())


def _split_objects(values: Collection[Any]) -> tuple[Floats, pa.Array]:
    numbers = [_number(value) for value in values]
    text = [spell(v) if n is None else None for v, n in zip(values, numbers, strict=True)]
    return np.array(numbers, np.float64), pa.array(text, TEXT)


def _number(value: Any) -> float | None:
    if isinstance(value, float | np.floating | Decimal):
        return float(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(value).total_seconds()
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return float(value) if is_whole and abs(value) < EXACT else None
