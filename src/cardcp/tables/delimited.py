"""CSV and its relatives."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from cardcp.errors import CardcpError
from cardcp.tables.cells import tidy
from cardcp.tables.dialect import SEPARATORS, Dialect
from cardcp.tables.encoding import guess_encoding, open_text, undecodable
from cardcp.tables.grid import open_grid
from cardcp.tables.layout import HEAD_ROWS, Row, is_value
from cardcp.tables.source import Request, Source
from cardcp.tables.splitting import flatten, has_padding, split_rows

_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_MAX_LINE = 1 << 24


def open_delimited(path: Path, request: Request) -> Source:
    """Return the table in a text file."""
    encoding = request.dialect.encoding or guess_encoding(path, request.trained.encoding)
    sample = list(islice(_lines(path, encoding), HEAD_ROWS + (request.dialect.header or 0)))
    if re.match(r'\s*(<[?!]|<html|<table|\{\s*"|\[\s*[{[]|%PDF)', "".join(sample[:3]), re.I):
        raise CardcpError("it is JSON or a document. Save the table as CSV, Excel or Parquet.")
    hint = _HINT.fullmatch(sample[0]) if sample else None
    separator = request.dialect.separator or (hint[1] if hint else _guess(sample, request))
    is_padded = has_padding(sample, separator)

    def rows() -> Iterator[Row]:
        lines = _lines(path, encoding)
        if hint:
            lines = chain(["\n"], islice(lines, 1, None))
        return split_rows(lines, separator, is_padded)

    names = {mark: f"{name}s" for name, mark in SEPARATORS.items()}
    label = "Windows-1252" if encoding == "cp1252" else encoding.upper()
    facts = ["CSV", names.get(separator, f"separated by {separator}"), label]
    dialect = replace(request.dialect, separator=separator, encoding=encoding)
    return open_grid(rows, flatten, replace(request, dialect=dialect), facts, "line")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with open_text(path, encoding) as stream:
            for number, line in enumerate(iter(partial(stream.readline, _MAX_LINE), ""), 1):
                if len(line) == _MAX_LINE or "\0" in line:
                    raise CardcpError(
                        f"line {number} holds a NUL byte or has no end. Save the table again as "
                        "CSV, Excel or Parquet, or set data.encoding."
                    )
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise undecodable(path, encoding) from None


def _guess(sample: Sequence[str], request: Request) -> str:
    """Return the separator that gives the names sought, or else the most even rows."""
    if not isinstance(request.dialect.header, bool | None):
        sample = sample[request.dialect.header - 1 :]
    splits = {mark: _split(sample, mark) for mark in SEPARATORS.values()}
    found = {mark: _most_names(rows, request.names) for mark, rows in splits.items()}
    if not _is_spaced(splits[" "]) and found[" "] < max(2, len(request.names)):
        del found[" "]
    marks = [mark for mark, count in found.items() if count == max(found.values())]
    evenness = {mark: _evenness(splits[mark]) for mark in marks}
    best = max(evenness, key=evenness.__getitem__)
    if best == "," and _is_one_column(splits[","], request.trained):
        return ";"
    return best if evenness[best] or "," not in marks else ","


def _split(sample: Sequence[str], separator: str) -> list[list[str]]:
    try:
        rows = split_rows(sample, separator, has_padding(sample, separator), strict=False)
        return [list(row.cells) for row in rows]
    except CardcpError:
        return []


def _most_names(rows: Sequence[Sequence[str]], names: frozenset[str]) -> int:
    return max((len(names.intersection(map(tidy, row))) for row in rows if names), default=0)


def _evenness(rows: Sequence[Sequence[str]]) -> float:
    """Return the share of rows with the commonest width above 1, and no quote left in a cell."""
    widths = Counter[int]()
    for row in rows:
        if len(row) > 1:
            widths[len(row)] += 2 - any(cell.count('"') % 2 for cell in row)
    return max(widths.values()) / (2 * len(rows)) if widths else 0.0


def _is_spaced(rows: Sequence[Sequence[str]]) -> bool:
    """Spaces also part words, so they must part every row alike, and leave values."""
    if len({len(row) for row in rows[1:] or rows}) != 1:
        return False
    is_named = len(rows[0]) >= max(2, len(rows[-1]) - 1)
    has_other_marks = any(re.search(r"[;|]|,(\D|$)", cell) for cell in rows[-1])
    return is_named and any(map(is_value, rows[-1])) and not has_other_marks


def _is_one_column(rows: Sequence[Sequence[str]], trained: Dialect) -> bool:
    """Return whether the commas are all within numbers, below a single name or as in training."""
    split = [",".join(row) for row in rows if len(row) > 1]
    if not split or not all(map(is_value, split)):
        return False
    return len(rows[0]) == 1 or (trained.header is False and trained.decimal == ",")
