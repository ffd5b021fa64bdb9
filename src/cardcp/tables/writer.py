"""Writing a table chunk by chunk, whole or not at all."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cardcp.errors import CardcpError
from cardcp.outputs import output_file
from cardcp.tables.parquet import batches

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_BREAKS = re.compile(r'[,;"\t\r\n]')
_NUMBER = re.compile(r"[-+](\d+([.,]\d+)*[.,]?|[.,]\d+)([eE][-+]?\d+)?%?")


@contextmanager
def writing(path: Path, overwrite: bool = False) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows to `path`, which appears only if the block succeeds."""
    ending = path.suffix.lower()
    if ending not in (*_SEPARATORS, ".parquet"):
        raise CardcpError(f"{path} cannot be written. End its name in .csv, .tsv or .parquet.")
    with output_file(path, "cardcp-predict", overwrite) as scratch:
        writer = _Text(scratch, _SEPARATORS[ending]) if ending in _SEPARATORS else _Parquet(scratch)
        with closing(writer):
            yield writer.append


class _Text:
    def __init__(self, path: Path, separator: str) -> None:
        self.stream = path.open("w", encoding="utf-8", newline="")
        self.separator = separator
        self.has_header = False

    def append(self, frame: pd.DataFrame) -> None:
        if not self.has_header:
            self._write([[_escaped(str(name)) for name in frame.columns]])
            self.has_header = True
        self._write(zip(*(_as_text(series) for _, series in frame.items()), strict=True))

    def _write(self, rows: Iterable[Iterable[str]]) -> None:
        self.stream.writelines((self.separator.join(row) or '""') + "\n" for row in rows)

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


def _as_text(series: "pd.Series[Any]") -> list[str]:
    spell = repr if series.dtype.kind in "fiu" else lambda value: _escaped(str(value))
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    return ["" if is_missing else spell(value) for value, is_missing in cells]


def _escaped(text: str) -> str:
    """Return a cell that no spreadsheet runs or splits.

    Python's csv module would leave a lone carriage return unquoted, to start a row of its own.
    """
    if text.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _BREAKS.search(text) else text
