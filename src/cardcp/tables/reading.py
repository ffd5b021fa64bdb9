"""Reading a table whole, in pieces, or from a data frame, with one understanding of its columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cardcp.errors import CardcpError, warn
from cardcp.tables.cells import Cells, Values, cells_of, join, spell, tidy, values_of
from cardcp.tables.columns import Clues, clues_of, settle
from cardcp.tables.dialect import Dialect
from cardcp.tables.formats import opened
from cardcp.tables.kinds import Kind, guess_kind
from cardcp.tables.missing import blanked
from cardcp.tables.numbers import compact
from cardcp.tables.source import Piece, Request, Source, column_names, piece_rows


@dataclass(frozen=True)
class Reading:
    """A table, and how it was understood.

    Attributes:
        frame: Numbers as float64, categories with text levels, dates without a zone, and
            identifiers as text.
        kinds: The kind of each column. An identifier is no input to a model.
        notes: A few words on each column, for the user.
        summary: One line on the file, for the user.
        dialect: The dialect as settled. None is what the file did not show.
    """

    frame: pd.DataFrame
    kinds: dict[str, Kind]
    notes: dict[str, str]
    summary: str
    dialect: Dialect


def read_table(path: Path, dialect: Dialect, kinds: Mapping[str, Kind]) -> Reading:
    """Read a CSV, Excel or Parquet file, guessing the kinds of the columns not in `kinds`."""
    with opened(path, Request(dialect, names=frozenset(map(tidy, kinds))), whole=True) as source:
        names = column_names(source.header)
        forced = {names[place]: kinds[name] for name, place in _places(kinds, names).items()}
        columns = _gather(source, names, forced)
        index = names[0] if source.dialect.header and not source.header[0] else None
        reading = _understand(columns, forced, source.dialect, Dialect(), index)
    return replace(reading, summary=", ".join([*source.facts, *_footer(source)]))


def stream_table(
    path: Path, dialect: Dialect, kinds: Mapping[str, Kind], keep: Sequence[str], trained: Dialect
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield a file in pieces: the columns of `kinds` converted, and those of `keep` as they are.

    The file is read twice, so that a clue in its last row also settles its first. `trained`
    settles what the file leaves ambiguous, and its spellings of a missing value still hold.
    """
    dialect = replace(dialect, missing=[*(dialect.missing or ()), *(trained.missing or ())])
    request = Request(dialect, trained, frozenset(map(tidy, [*kinds, *keep])))
    with opened(path, request, whole=False) as source:
        places = _places([*kinds, *keep], column_names(source.header))

        def cells(piece: Piece, name: str) -> Cells:
            return _cells(source, piece, places[name], name, kinds[name])

        clues: dict[str, Clues] = {name: {} for name in kinds}
        for piece in source.pieces():
            for name, kind in kinds.items():
                clues[name] = {**clues_of(cells(piece, name), kind), **clues[name]}
        columns, _ = settle(kinds, clues, source.dialect, trained)
        for fact in _footer(source):
            warn(f"{path}: {fact}.")
        for piece in source.pieces():
            inputs = {name: column.convert(cells(piece, name)) for name, column in columns.items()}
            kept = {name: _untouched(piece.column(places[name])) for name in keep}
            yield _frame(inputs, len(piece.lines)), _frame(kept, len(piece.lines))


def interpret(
    frame: pd.DataFrame, kinds: Mapping[str, Kind], trained: Dialect | None = None
) -> Reading:
    """Understand a data frame as `read_table` would a file, but trust its dtypes.

    `trained` is as for `stream_table`.
    """
    trained = trained or Dialect()
    piece_rows(frame.shape[1])
    names = column_names([str(name) for name in frame.columns])
    forced = {names[place]: kinds[name] for name, place in _places(kinds, names).items()}
    only_numbers = set(forced.values()) <= {"number"} and not trained.missing
    if only_numbers and (reading := _of_plain_numbers(frame, names)):
        return reading
    lines, columns = np.arange(1, len(frame) + 1), {}
    for name, (_, series) in zip(names, frame.items(), strict=True):
        columns[name] = blanked(cells_of(name, values_of(series), lines, "row"), trained.missing)
        if kind := _kind_of_dtype(series.dtype):
            forced.setdefault(name, kind)
    try:
        reading = _understand(columns, forced, Dialect(), trained, None)
    except CardcpError as error:
        raise CardcpError(
            f"In the data frame, {error} From Python, convert or drop the column."
        ) from None
    return reading if names else replace(reading, frame=_frame({}, len(frame)))


def _gather(source: Source, names: Sequence[str], forced: Mapping[str, Kind]) -> dict[str, Cells]:
    """Return every column whole, but for the empty margins that spreadsheets leave."""
    parts: dict[str, list[Cells]] = {name: [] for name in names}
    for piece in source.pieces():
        for place, name in enumerate(names):
            parts[name].append(_cells(source, piece, place, name, forced.get(name)))
    columns, lines = {}, None
    for place, name in enumerate(names):
        cells = join(parts.pop(name))
        lines = cells.lines if lines is None else lines
        is_margin = not source.header[place] and (source.dialect.header or name == names[-1])
        if cells.count or name in forced or not is_margin:
            columns[name] = replace(cells, lines=lines)
    return columns


def _cells(source: Source, piece: Piece, place: int, name: str, kind: Kind | None) -> Cells:
    cells = cells_of(name, piece.column(place), piece.lines, source.unit)
    cells = blanked(cells, source.dialect.missing)
    return compact(cells) if kind in ("number", None) else cells


def _understand(
    columns: dict[str, Cells],
    forced: Mapping[str, Kind],
    dialect: Dialect,
    trained: Dialect,
    index: str | None,
) -> Reading:
    """Convert whole columns, taking each out of `columns` to free its memory."""
    kinds = {
        name: forced.get(name) or guess_kind(cells, is_index=name == index)
        for name, cells in columns.items()
    }
    clues = {name: clues_of(columns[name], kind) for name, kind in kinds.items()}
    settled, dialect = settle(kinds, clues, dialect, trained)
    arrays = {name: column.convert(columns.pop(name)) for name, column in settled.items()}
    notes = {name: column.note(arrays[name]) for name, column in settled.items()}
    rows = max(map(len, arrays.values()), default=0)
    return Reading(_frame(arrays, rows), kinds, notes, "data frame", dialect)


def _of_plain_numbers(frame: pd.DataFrame, names: list[str]) -> Reading | None:
    """Return the reading of a frame that needs no understanding, in one step for all columns."""
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in frame.dtypes):
        return None
    numbers = frame.to_numpy(np.float64, copy=True)
    if np.isinf(numbers).any():
        return None
    missing = zip(names, np.isnan(numbers).sum(axis=0), strict=True)
    notes = {name: f"number, {count:,} missing" if count else "number" for name, count in missing}
    plain = pd.DataFrame(numbers, columns=names, copy=False)
    return Reading(plain, dict.fromkeys(names, "number"), notes, "data frame", Dialect())


def _kind_of_dtype(dtype: Any) -> Kind | None:
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    return "number" if dtype.kind in "fium" else "date" if dtype.kind == "M" else None


def _places(wanted: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Return the position of each wanted column, or name all that are missing."""
    known = {name: place for place, name in enumerate(names)}
    places = {name: known.get(tidy(name), -1) for name in wanted}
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


def _footer(source: Source) -> list[str]:
    if not source.footer:
        return []
    return [f"notes or totals from {source.unit} {source.footer[0]} on are left out"]


def _untouched(values: Values) -> Any:
    """Return values in a type that is the same for every piece. A sheet's mixed cells are text."""
    if isinstance(values, np.ndarray):
        values = pa.array([spell(value) for value in values], pa.large_string())
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pa.types.is_large_string(values.type) or pa.types.is_string(values.type):
        return pd.array(values.to_numpy(zero_copy_only=False), dtype="string")
    return pd.arrays.ArrowExtensionArray(values)


def _frame(arrays: Mapping[str, Any], rows: int) -> pd.DataFrame:
    return pd.DataFrame(dict(arrays), index=pd.RangeIndex(rows), copy=False)
