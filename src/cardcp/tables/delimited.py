"""CSV and its relatives: CleverCSV finds the separator, and Python's csv module splits the rows.

The readers of pandas and pyarrow do not say on which line a row starts, and every refusal names it.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from cardcp.errors import CardcpError
from cardcp.tables.cells import TEXT
from cardcp.tables.dialect import SEPARATORS
from cardcp.tables.encoding import MAX_LINE, detect_encoding, open_binary
from cardcp.tables.grid import open_grid
from cardcp.tables.layout import HEAD_ROWS, Row, is_blank, is_value
from cardcp.tables.source import Request, Source

_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_DOCUMENT = re.compile(r'\s*(<[?!]|<html|<table|\{\s*"|\[\s*[{[]|%PDF)', re.IGNORECASE)
_MARKS = ["\t", ";", "|", ","]
_SNIFFED = 1 << 15  # characters that are enough to detect the separator


def open_delimited(path: Path, request: Request) -> Source:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    with open_binary(path) as stream:
        encoding = request.dialect.encoding or detect_encoding(stream, request.trained.encoding)
    sample = list(islice(_lines(path, encoding), HEAD_ROWS + (request.dialect.header or 0)))
    if _DOCUMENT.match("".join(sample[:3])):
        raise CardcpError("it is JSON or a document. Save the table as CSV, Excel or Parquet.")
    hint = _HINT.fullmatch(sample[0]) if sample else None
    separator = request.dialect.separator or (hint[1] if hint else _sniff(sample, request))
    quoted = rf'(?:^|{re.escape(separator)})( *)"(?:[^"]|"")*"( *)'
    is_padded = any(map(any, re.findall(quoted, "".join(sample), re.MULTILINE)))

    def rows() -> Iterator[Row]:
        lines = _lines(path, encoding)
        return _split(
            chain(["\n"], islice(lines, 1, None)) if hint else lines, separator, is_padded
        )

    names = {mark: f"{name}s" for name, mark in SEPARATORS.items()}
    label = "Windows-1252" if encoding == "cp1252" else encoding.upper()
    facts = ["CSV", names.get(separator, f"separated by {separator}"), label]
    dialect = replace(request.dialect, separator=separator, encoding=encoding)
    return open_grid(
        rows, partial(pa.array, type=TEXT), replace(request, dialect=dialect), facts, "line"
    )


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with io.TextIOWrapper(open_binary(path), encoding, "surrogateescape", newline="") as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_LINE), ""), 1):
            if "\0" in line:
                near = line[max(0, line.index("\0") - 20) :].partition("\0")[0]
                raise CardcpError(
                    f"line {number} holds a NUL character after {near!r}. Remove the NULs, as "
                    "tr -d '\\000' does. If there are many, the file is damaged or not a table."
                )
            if len(line) == MAX_LINE:
                raise CardcpError(
                    f"line {number} has no end, so this is not a table. Save it again as CSV, "
                    "Excel or Parquet."
                )
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise CardcpError(
                    f"line {number} is not {encoding} text, or this is not a table. Save the file "
                    "as UTF-8, or set data.encoding."
                )
            yield line.lstrip("\ufeff").rstrip("\x1a")


def _split(lines: Iterable[str], separator: str, is_padded: bool) -> Iterator[Row]:
    """Yield the rows, each with its first line. `is_padded` says that spaces surround quotes."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    elif is_padded:
        lines = map(partial(re.compile(rf'" +(?={re.escape(separator)}|\r?$)').sub, '"'), lines)
    skip, line = is_padded or separator == " ", 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip, strict=True)
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise CardcpError(
            f"the row on line {line} has a quotation mark that is stray or never closed "
            f"({error}). The file may be cut off. Correct it, or set data.separator."
        ) from None


def _sniff(sample: Sequence[str], request: Request) -> str:
    """Return the separator. CleverCSV does not detect spaces or decimal commas, so this does."""
    from clevercsv import Detector  # slow to import, and only files need it

    if not isinstance(request.dialect.header, bool | None):
        sample = sample[request.dialect.header - 1 :]
    lines = [line.rstrip("\r\n") for line in sample if line.strip()]
    lines = lines[: max(5, _SNIFFED // max(map(len, lines), default=1))]
    rows = {mark: _try_split(sample, mark) for mark in SEPARATORS.values()}
    # Prefer marks that split every row alike, or CleverCSV would pick | for a column of a|b|c.
    even = [mark for mark in _MARKS if _is_even(rows[mark])]
    found = Detector().detect("\n".join(lines), even or _MARKS)
    separator = (found and found.delimiter) or [*even, ","][0]
    if separator == "," and _is_one_column(rows[","], request):
        return ";"
    is_parted = _is_even(rows[separator][1:] or rows[separator])
    return " " if not is_parted and _is_spaced(rows[" "]) else separator


def _try_split(sample: Sequence[str], separator: str) -> list[Sequence[str]]:
    try:
        return [row.cells for row in _split(sample, separator, False) if not is_blank(row.cells)]
    except CardcpError:
        return []


def _is_even(rows: Sequence[Sequence[str]]) -> bool:
    return len(widths := set(map(len, rows))) == 1 and min(widths) > 1


def _is_spaced(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether spaces are the separator: they split all rows alike, and leave values."""
    if not _is_even(rows[1:] or rows):
        return False
    is_named = len(rows[0]) >= max(2, len(rows[-1]) - 1)
    has_other_marks = any(re.search(r"[;|]|,(\D|$)", cell) for cell in rows[-1])
    return is_named and any(map(is_value, rows[-1])) and not has_other_marks


def _is_one_column(rows: Sequence[Sequence[str]], request: Request) -> bool:
    """Return whether the file is a single column of numbers that hold commas, such as 1,5."""
    split = [",".join(row) for row in rows if len(row) > 1]
    if not split or not all(map(is_value, split)):
        return False
    return len(rows[0]) == 1 or (request.trained.header is False and request.trained.decimal == ",")
