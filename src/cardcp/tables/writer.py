"""Writing a table piece by piece, whole or not at all."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cardcp.errors import CardcpError
from cardcp.files import atomic
from cardcp.tables.parquet import batches

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+](\d+([.,]\d+)*[.,]?|[.,]\d+)([eE][-+]?\d+)?%?")


@contextmanager
def writing(path: Path) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows to `path`, which appears only if the block succeeds."""
    ending = path.suffix.lower()
    if ending not in (*_SEPARATORS, ".parquet"):
        raise CardcpError(f"{path} cannot be written. End its name in .csv, .tsv or .parquet.")
    if path.is_dir():
        raise CardcpError(f"{path} is a folder. Name a file to write.")
    with atomic(path) as scratch:
        writer = _Text(scratch, _SEPARATORS[ending]) if ending in _SEPARATORS else _Parquet(scratch)
        with closing(writer):
            yield writer.append


class _Text:
    def __init__(self, path: Path, separator: str) -> None:
        self.stream = path.open("w", encoding="utf-8", newline="")
        self.separator = separator
        self.has_header = False

    def append(self, frame: pd.DataFrame) -> None:
        columns = {place: _as_saved(series) for place, (_, series) in enumerate(frame.items())}
        pd.DataFrame(columns, copy=False).to_csv(
            self.stream,
            sep=self.separator,
            header=False if self.has_header else [_inert(str(name)) for name in frame.columns],
            index=False,
            lineterminator="\n",
        )
        self.has_header = True

    def close(self) -> None:
        self.stream.close()


class _Parquet:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: pq.ParquetWriter | None = None
        self.filled: set[str] = set()

    def append(self, frame: pd.DataFrame) -> None:
        columns = [_to_arrow(series) for _, series in frame.items()]
        table = pa.table(columns, names=[str(name) for name in frame.columns])
        if self.writer is None:
            self.writer = pq.ParquetWriter(self.path, table.schema)
        pairs = zip(self.writer.schema, table.columns, strict=True)
        schema = pa.schema([self._widened(field, column) for field, column in pairs])
        if schema != self.writer.schema:
            self.writer.close()
            self.writer = _rewritten(self.path, schema)
        self.writer.write_table(_cast(table, schema))
        self.filled |= {name for name in table.column_names if _has_values(table[name])}

    def close(self) -> None:
        (self.writer or pq.ParquetWriter(self.path, pa.schema([]))).close()

    def _widened(self, field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
        """Return the field with a type that also holds `column`. Missing values have no say."""
        if not _has_values(column) or field.type == column.type:
            return field
        if field.name not in self.filled:
            return field.with_type(column.type)
        both = [pa.schema([field]), pa.schema([field.with_type(column.type)])]
        return pa.unify_schemas(both, promote_options="permissive").field(0)


def _rewritten(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Return an open writer that has written the rows of `path` again, with a new schema."""
    old = path.rename(path.with_suffix(".old"))
    try:
        writer = pq.ParquetWriter(path, schema)
        for batch in batches(old, 8192):
            writer.write_table(_cast(pa.table(batch), schema))
    finally:
        old.unlink()
    return writer


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        column.cast(field.type) if _has_values(column) else pa.nulls(len(column), field.type)
        for column, field in zip(table.columns, schema, strict=True)
    ]
    return pa.table(columns, schema=schema)


def _has_values(column: pa.ChunkedArray) -> bool:
    return column.null_count < len(column)


def _to_arrow(series: "pd.Series[Any]") -> pa.Array:
    array = pa.array(series)
    return array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array


def _as_saved(series: "pd.Series[Any]") -> Any:
    if series.dtype.kind == "f":
        return series.to_numpy("float64", na_value=float("nan"))
    if series.dtype.kind in "iubM":
        return series.array
    return pd.array([_inert(value) for value in series], dtype=object)


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value
