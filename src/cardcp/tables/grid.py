"""From the rows of a text file or a sheet to a table whose rows all have the same width."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from cardcp.errors import CardcpError
from cardcp.tables.cells import Values
from cardcp.tables.layout import HEAD_ROWS, Row, above_footer, find_start, is_blank, is_units
from cardcp.tables.source import Chunk, Request, Skipped, Source, chunk_rows

Flatten = Callable[[list[Any]], Values]


def open_grid(
    rows: Callable[[], Iterator[Row]],
    flatten: Flatten,
    request: Request,
    facts: Sequence[str],
    unit: str,
) -> Source:
    """Return the table that `rows` reads. `flatten` makes one array of a list of cells."""
    skipped = Skipped()
    head = list(islice(_filled(rows(), Skipped()), HEAD_ROWS + (request.dialect.header or 0)))
    if not head:
        raise CardcpError("there is nothing in it. Choose a file that holds a table.")
    size = chunk_rows(max(len(row.cells) for row in head))
    start, has_header = find_start(head, request)
    first, body = head[start], head[start + has_header :]
    header = first.texts if has_header else [""] * len(first.cells)
    if has_header and request.dialect.separator in ("\t", " ") and _has_row_names(header, body):
        header = ["", *header]
    if has_header and is_units(body, request.dialect.missing or ()):
        skipped.units = body[0].line
    top = skipped.units + 1 if skipped.units else first.line + has_header
    fewest = _filled_width(header) or _filled_width(first.texts)

    def chunks() -> Iterator[Chunk]:
        skipped.blank.clear()
        filled = _filled((row for row in rows() if row.line >= top), skipped)
        table = above_footer(filled, len(header), skipped.footer)
        fitted = (_to_width(row, fewest, len(header), first.line) for row in table)
        yield _chunk(islice(fitted, size), len(header), flatten)
        while len((chunk := _chunk(islice(fitted, size), len(header), flatten)).lines):
            yield chunk

    place = f"header on {unit} {first.line}" if has_header else "no header"
    place += f", data from {unit} {first.line}" if start and not has_header else ""
    dialect = replace(request.dialect, header=has_header and first.line)
    return Source(header, chunks, dialect, [*facts, place], unit, skipped)


def _filled(rows: Iterable[Row], skipped: Skipped) -> Iterator[Row]:
    """Yield the rows that are not blank. Note the others in `skipped`, except final empty lines."""
    empty: list[int] = []
    for row in rows:
        if not row.cells:
            empty = [*empty[:5], row.line]
            continue
        if empty:
            skipped.add(empty)
            empty = []
        if is_blank(row.cells):
            skipped.add([row.line])
        else:
            yield row


def _has_row_names(header: Sequence[str], body: Sequence[Row]) -> bool:
    """Return whether each row starts with a name that has no header, as R's write.table does."""
    are_longer = all(len(row.cells) == len(header) + 1 for row in body)
    are_distinct = len({row.cells[0] for row in body}) == len(body)
    return are_longer and are_distinct and any(row.cells[-1] for row in body)


def _filled_width(texts: Sequence[str]) -> int:
    return max((place + 1 for place, text in enumerate(texts) if text), default=0)


def _to_width(row: Row, fewest: int, width: int, first: int) -> Row:
    """Pad a row of `fewest` cells or more, or drop blank extra cells. Refuse any other row."""
    count = len(row.cells)
    if count == width:
        return row
    if count >= fewest and is_blank(row.cells[width:]):
        return Row(row.line, [*row.cells[:width], *[""] * (width - count)])
    remedy = (
        "Put quotes around cells that hold the separator"
        if count > width
        else "The file may be cut off. Complete or remove that line"
    )
    raise CardcpError(
        f"line {row.line} has {count} {'cell' if count == 1 else 'cells'}, starting "
        f"{row.cells[0][:40]!r}, but line {first} has {width}. {remedy}, or set data.separator "
        "or data.header."
    )


def _chunk(rows: Iterable[Row], width: int, flatten: Flatten) -> Chunk:
    rows = list(rows)
    flat = flatten(list(chain.from_iterable(row.cells for row in rows)))
    starts = np.arange(len(rows)) * width
    lines = np.array([row.line for row in rows], np.int64)
    return Chunk(lines, lambda place: flat.take(starts + place))
