"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cardcp.tables.cells import cells_of
from cardcp.tables.dialect import Dialect
from cardcp.tables.source import Chunk, Request, Skipped, Source, chunk_rows


def open_parquet(path: Path, request: Request) -> Source:
    """Return the table in a Parquet file."""
    with path.open("rb") as stream:
        schema = pq.read_schema(stream)
    size, skipped = chunk_rows(len(schema)), Skipped()

    def chunks() -> Iterator[Chunk]:
        done = 0
        skipped.blank.clear()
        with path.open("rb") as stream:  # no reading ahead, so memory does not grow with the file
            file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)
            for batch in file.iter_batches(size, use_threads=False):
                yield _chunk(batch, done, skipped)
                done += len(batch)
        if not done:
            yield _chunk(pa.RecordBatch.from_pylist([], schema), 0, skipped)

    given = request.dialect
    dialect = Dialect(decimal=given.decimal, dayfirst=given.dayfirst, missing=given.missing)
    return Source(schema.names, chunks, dialect, ["Parquet"], "row", skipped)


def _chunk(batch: pa.RecordBatch, done: int, skipped: Skipped) -> Chunk:
    lines = np.arange(len(batch)) + done + 1
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        cells = cells_of("", column, lines, "row")
        filled |= cells.written | ~np.isnan(cells.numbers)
        if filled.all():
            return Chunk(lines, batch.column)
    skipped.add(lines[~filled].tolist())
    return Chunk(lines[filled], batch.filter(filled).column)
