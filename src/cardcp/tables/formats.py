"""Opening a file as the format that its first bytes show, whatever its name."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from cardcp.errors import CardcpError, suggestion
from cardcp.tables.cells import cells_of
from cardcp.tables.delimited import open_delimited
from cardcp.tables.dialect import Dialect
from cardcp.tables.grid import open_grid
from cardcp.tables.layout import Row
from cardcp.tables.source import Chunk, Request, Skipped, Source, chunk_rows

MAX_BYTES = 16 * 10**9
MAX_WORKBOOK_BYTES = 10**9


@contextmanager
def opened(path: Path, request: Request, *, whole: bool) -> Iterator[Source]:
    """Yield the table in a file, and put the file's name on every fault met within the block."""
    try:
        yield _open(path, request, whole)
    except CardcpError as error:
        raise CardcpError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise CardcpError(f"{path}: {error}. Save it as UTF-8, or set data.encoding.") from None
    except PermissionError:
        raise CardcpError(f"{path} cannot be opened. Close it, or allow reading it.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        detail = " ".join(str(error).split())[:200]
        raise CardcpError(f"{path} is cut off or damaged ({detail}). Save it again.") from error


def _open(path: Path, request: Request, whole: bool) -> Source:
    if not path.exists():
        raise CardcpError("there is no such file. Check the path.")
    if not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise CardcpError(f"it is {what}. Name one CSV, Excel or Parquet file.")
    with path.open("rb") as stream:
        start = stream.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        _check_size(path, MAX_WORKBOOK_BYTES, "Save it as CSV or Parquet")
        return _open_workbook(path, request)
    if whole:
        _check_size(path, MAX_BYTES, "Use a sample of its rows")
    return _open_parquet(path, request) if start == b"PAR1" else open_delimited(path, request)


def _check_size(path: Path, limit: int, remedy: str) -> None:
    if (size := path.stat().st_size) > limit:
        raise CardcpError(f"it is {size / 1e9:.1f} GB, and the limit is {limit / 1e9:g}. {remedy}.")


def _open_parquet(path: Path, request: Request) -> Source:
    with path.open("rb") as stream:
        schema = pq.read_schema(stream)
    size, skipped = chunk_rows(len(schema)), Skipped()

    def chunks() -> Iterator[Chunk]:
        done = 0
        skipped.blank.clear()
        with path.open("rb") as stream:  # no reading ahead, so memory does not grow with the file
            file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 16)
            for batch in file.iter_batches(size, use_threads=False):
                yield _without_blank_rows(batch, done, skipped)
                done += len(batch)
        if not done:
            yield _without_blank_rows(pa.RecordBatch.from_pylist([], schema), 0, skipped)

    given = request.dialect
    dialect = Dialect(decimal=given.decimal, dayfirst=given.dayfirst, missing=given.missing)
    return Source(schema.names, chunks, dialect, ["Parquet"], "row", skipped)


def _without_blank_rows(batch: pa.RecordBatch, done: int, skipped: Skipped) -> Chunk:
    lines = np.arange(len(batch)) + done + 1
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        cells = cells_of("", column, lines, "row")
        filled |= cells.written | ~np.isnan(cells.numbers)
        if filled.all():
            return Chunk(lines, batch.column)
    skipped.add(lines[~filled].tolist())
    return Chunk(lines[filled], batch.filter(filled).column)


def _open_workbook(path: Path, request: Request) -> Source:
    """Return the table on one sheet. A formula gives the value that was saved with it."""
    try:
        with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = _chosen_sheet(book, request)
    except CalamineError as error:
        raise CardcpError(
            f"it is not a workbook that can be read ({error}). If it is a zip file, unpack it. "
            "Otherwise save it again, without a password."
        ) from None

    def rows() -> Iterator[Row]:
        return starmap(Row, enumerate(sheet.iter_rows() if sheet.height else [], 1))

    dialect = replace(request.dialect, sheet=sheet.name, separator=None, encoding=None)
    facts = ["Workbook", f"sheet {sheet.name!r}"]
    flatten = partial(np.array, dtype=object)
    return open_grid(rows, flatten, replace(request, dialect=dialect), facts, "row")


def _chosen_sheet(book: CalamineWorkbook, request: Request) -> CalamineSheet:
    names, given = book.sheet_names, request.dialect.sheet
    if given is None:
        return _only_table(book, request)
    if str(given) in names:
        return book.get_sheet_by_name(str(given))
    if isinstance(given, int) and given <= len(names):
        return book.get_sheet_by_index(given - 1)
    raise CardcpError(f"data.sheet cannot be {given!r}. {suggestion(str(given), names)}")


def _only_table(book: CalamineWorkbook, request: Request) -> CalamineSheet:
    visible = [one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
    sheets = [book.get_sheet_by_name(name) for name in visible or book.sheet_names]
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]
    tables = tables or [sheet for sheet in sheets if sheet.height] or sheets[:1]
    tables = [sheet for sheet in tables if sheet.name == request.trained.sheet] or tables
    if len(tables) != 1:
        raise CardcpError(
            f"{len(tables)} sheets hold a table. Set data.sheet to one of: "
            f"{', '.join(sheet.name for sheet in tables)}."
        )
    return tables[0]
