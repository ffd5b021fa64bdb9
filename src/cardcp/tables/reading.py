"""Reading a table whole, in chunks, or from a data frame. All three read a column alike."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cardcp.errors import CardcpError, warn
from cardcp.tables.cells import TEXT, Cells, Values, cells_of, join, spell, values_of
from cardcp.tables.columns import Shown, combined, evidence_of, resolve
from cardcp.tables.dialect import Dialect
from cardcp.tables.formats import opened
from cardcp.tables.kinds import Kind, are_times, guess_kind, kind_of_classes
from cardcp.tables.missing import blanked
from cardcp.tables.numbers import compact
from cardcp.tables.source import Chunk, Request, Source, chunk_rows, column_names
from cardcp.tables.spelling import find_each, fold


@dataclass(frozen=True)
class Reading:
    """A table with its columns converted, and what was found out about them.

    Attributes:
        frame: Numbers as float64, categories with text levels, dates as local times, times
            of day as the time since midnight, and identifiers as text.
        kinds: The kind of each column. An identifier is never an input to a model.
        notes: A few words on each column, for the user.
        summary: One line on the file, for the user.
        dialect: The dialect as resolved. A key is None if the file did not show it.
    """

    frame: pd.DataFrame
    kinds: dict[str, Kind]
    notes: dict[str, str]
    summary: str
    dialect: Dialect


def read_table(
    path: Path,
    dialect: Dialect,
    kinds: Mapping[str, Kind],
    *,
    named: Sequence[str] = (),
    target: str | None = None,
    zone: str | None = None,
    others: bool = True,
) -> Reading:
    """Read a CSV, Excel or Parquet file, guessing the kinds of the columns not in `kinds`.

    Args:
        named: Further columns that the user names. These and `kinds` keep the user's spelling.
        target: A column whose levels, if it has any, are classes.
        zone: The time zone to convert all dates to. By default each keeps its local clock.
        others: Whether to read the columns that are not named.
    """
    request = Request(dialect, names=frozenset(map(fold, kinds)))
    with opened(path, request, whole=True) as source:
        names, wanted = column_names(source.header), [*dict.fromkeys([*kinds, *named])]
        for name, places in zip(wanted, find_each(wanted, names), strict=True):
            if len(places) == 1:
                names[places[0]] = name
        forced = {names[place]: kinds[name] for name, place in _places(kinds, names).items()}
        unread = () if others else {*names} - {names[p] for p in _places(wanted, names).values()}
        columns = _gather(source, names, forced, unread)
        index = names[0] if source.dialect.header and not source.header[0] else None
        kinds = _kinds(columns, forced, index)
        if source.dialect.separator and any(
            kind == "category" and len(columns[name].stored) for name, kind in kinds.items()
        ):
            # Read again, since `compact` has turned a category's code 1.10 into the number 1.1.
            columns = _gather(source, names, kinds, unread)
        reading = _convert(columns, kinds, source.dialect, None, zone, target)
    facts = [*source.facts, *source.skipped.phrases(source.unit, with_blank=False)]
    return replace(reading, summary=", ".join(facts))


def stream_table(
    path: Path, dialect: Dialect, kinds: Mapping[str, Kind], keep: Sequence[str], trained: Dialect
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield a file in chunks: the columns of `kinds` converted, and those of `keep` as they are.

    The file is read twice, first to find its decimal mark and date order. If it shows none, those
    of `trained` are used. Categories come as written, for `Levels` to look up.
    """
    dialect = replace(dialect, missing=[*(dialect.missing or ()), *(trained.missing or ())])
    request = Request(dialect, trained, frozenset(map(fold, [*kinds, *keep])))
    with opened(path, request, whole=False) as source:
        places = _places([*kinds, *keep], column_names(source.header))
        zones = {name: trained.zones_of(name) for name in kinds}

        def cells(chunk: Chunk, name: str) -> Cells:
            return _cells(source, chunk, places[name], name, kinds[name])

        evidence: dict[str, Shown] = {name: {} for name in kinds}
        for chunk in source.chunks():
            for name, kind in kinds.items():
                evidence[name] = combined(evidence[name], evidence_of(cells(chunk, name), kind))
        columns, _ = resolve(kinds, evidence, source.dialect, trained)
        for fact in source.skipped.phrases(source.unit, with_blank=True):
            warn(f"{path}: {fact}.")
        for chunk in source.chunks():
            inputs = {
                name: column.convert(cells(chunk, name), zones, training=False)
                for name, column in columns.items()
            }
            kept = {name: _untouched(chunk.column(places[name])) for name in keep}
            yield _frame(inputs, len(chunk.lines)), _frame(kept, len(chunk.lines))


def interpret(
    frame: pd.DataFrame,
    kinds: Mapping[str, Kind],
    trained: Dialect | None = None,
    *,
    zone: str | None = None,
    missing: Sequence[str] | None = None,
) -> Reading:
    """Convert a data frame's columns as `read_table` would a file's, but trust its dtypes.

    With `trained`, these are new rows, and are read as by `stream_table`.
    """
    missing = trained.missing if trained else missing
    chunk_rows(frame.shape[1])
    names = column_names([str(name) for name in frame.columns])
    forced = {names[place]: kinds[name] for name, place in _places(kinds, names).items()}
    only_numbers = set(forced.values()) <= {"number"} and not missing
    if only_numbers and (reading := _of_plain_numbers(frame, names)):
        return reading
    lines, columns = np.arange(1, len(frame) + 1), {}
    for name, (_, series) in zip(names, frame.items(), strict=True):
        columns[name] = blanked(cells_of(name, values_of(series), lines, "row"), missing)
        if kind := _kind_of_dtype(series.dtype):
            forced.setdefault(name, kind)
    try:
        found = _kinds(columns, forced, None) | (forced if trained else {})
        reading = _convert(columns, found, Dialect(), trained, zone)
    except CardcpError as error:
        raise CardcpError(
            f"In the data frame, {error} From Python, convert or drop the column."
        ) from None
    return reading if names else replace(reading, frame=_frame({}, len(frame)))


def _gather(
    source: Source, names: Sequence[str], forced: Mapping[str, Kind], unread: Collection[str]
) -> dict[str, Cells]:
    """Return each column's cells whole. Drop the empty, unnamed ones that spreadsheets leave."""
    wanted = [(place, name) for place, name in enumerate(names) if name not in unread]
    parts: dict[str, list[Cells]] = {name: [] for _, name in wanted}
    for chunk in source.chunks():
        for place, name in wanted:
            parts[name].append(_cells(source, chunk, place, name, forced.get(name)))
    columns, lines = {}, None
    for place, name in wanted:
        cells = join(parts.pop(name))
        lines = cells.lines if lines is None else lines
        is_margin = not source.header[place] and (source.dialect.header or name == names[-1])
        if cells.count or name in forced or not is_margin:
            columns[name] = replace(cells, lines=lines)
    return columns


def _cells(source: Source, chunk: Chunk, place: int, name: str, kind: Kind | None) -> Cells:
    cells = cells_of(name, chunk.column(place), chunk.lines, source.unit)
    cells = blanked(cells, source.dialect.missing)
    return compact(cells) if kind in ("number", None) else cells


def _kinds(
    columns: Mapping[str, Cells], forced: Mapping[str, Kind], index: str | None
) -> dict[str, Kind]:
    """Guess the kinds of training columns. One that is declared as dates may hold times of day."""
    kinds = {n: forced.get(n) or guess_kind(c, is_index=n == index) for n, c in columns.items()}
    kinds |= {n: kind_of_classes(columns[n]) for n, kind in kinds.items() if kind == "class"}
    return {n: "time" if k == "date" and are_times(columns[n]) else k for n, k in kinds.items()}


def _convert(
    columns: dict[str, Cells],
    kinds: dict[str, Kind],
    dialect: Dialect,
    trained: Dialect | None,
    zone: str | None,
    target: str | None = None,
) -> Reading:
    """Convert whole columns, taking each out of `columns` to free its memory."""
    evidence = {name: evidence_of(columns[name], kind) for name, kind in kinds.items()}
    resolved, dialect = resolve(kinds, evidence, dialect, trained or Dialect())
    known = Dialect(zones=zone) if zone else trained
    zones = {name: known.zones_of(name) for name in kinds} if known else {}
    arrays = {
        name: column.convert(columns.pop(name), zones, training=not trained, target=name == target)
        for name, column in resolved.items()
    }
    notes = {name: column.note(arrays[name]) for name, column in resolved.items()}
    rows = max(map(len, arrays.values()), default=0)
    return Reading(_frame(arrays, rows), kinds, notes, "data frame", replace(dialect, zones=zones))


def _of_plain_numbers(frame: pd.DataFrame, names: list[str]) -> Reading | None:
    """Return the reading of a frame of numeric dtypes in one quick step, or None for any other."""
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in frame.dtypes):
        return None
    numbers = frame.to_numpy(np.float64, copy=True)
    if np.isinf(numbers).any():
        return None
    missing = zip(names, np.isnan(numbers).sum(axis=0), strict=True)
    notes = {name: f"number, {count:,} missing" if count else "number" for name, count in missing}
    plain = pd.DataFrame(numbers, columns=names, copy=False)
    return Reading(plain, dict.fromkeys(names, "number"), notes, "data frame", Dialect(zones={}))


def _kind_of_dtype(dtype: Any) -> Kind | None:
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    return "number" if dtype.kind in "fium" else "date" if dtype.kind == "M" else None


def _places(wanted: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Return the position of each wanted column, or name all that are missing."""
    found = zip(wanted, find_each([*wanted], names), strict=True)
    places = {name: each[0] if len(each) == 1 else -1 for name, each in found}
    if absent := [name for name, place in places.items() if place < 0]:
        spare = [name for name in names if name not in places]
        listed = ", ".join(
            _with_nearest(name, spare if len(absent) < 50 else []) for name in absent
        )
        shown = ", ".join(names[:30]) + (", …" if len(names) > 30 else "")
        raise CardcpError(
            f"the table has no {'column' if len(absent) == 1 else 'columns'} {listed}. "
            f"Its columns are: {shown}. If those were misread, set data.header or data.separator."
        )
    return places


def _with_nearest(name: str, choices: Collection[str]) -> str:
    folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(name.casefold(), folded, n=1)
    return f"{name!r} (did you mean {folded[nearest[0]]!r}?)" if nearest else repr(name)


def _untouched(values: Values) -> Any:
    """Return values in a type that is the same for every chunk. A sheet's mixed cells are text."""
    if isinstance(values, np.ndarray):
        values = pa.array([spell(value) for value in values], TEXT)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_large_string(values.type) or pa.types.is_string(values.type):
        return pd.array(values.to_numpy(zero_copy_only=False), dtype="string")
    return pd.arrays.ArrowExtensionArray(values)


def _frame(arrays: Mapping[str, Any], rows: int) -> pd.DataFrame:
    return pd.DataFrame(dict(arrays), index=pd.RangeIndex(rows), copy=False)
