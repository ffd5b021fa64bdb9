"""Splitting lines into cells: by Python's csv module if they hold quotes, else in bulk by Arrow."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cardcp.errors import CardcpError
from cardcp.tables.cells import TEXT
from cardcp.tables.layout import Row, is_blank


class _Unsplit(Sequence[str]):
    """The cells of a line without quotes, which most often need never be Python strings."""

    def __init__(self, text: str, separator: str) -> None:
        self.text, self.separator = text.rstrip("\r\n"), separator

    def __len__(self) -> int:
        return self.text.count(self.separator) + 1

    def __iter__(self) -> Iterator[str]:
        return iter(self.text.split(self.separator))

    def __getitem__(self, place: Any) -> Any:
        return list(self)[place]


def split_rows(
    lines: Iterable[str], separator: str, is_padded: bool, *, strict: bool = True
) -> Iterator[Row]:
    """Yield the rows that are not blank, each with the line that it starts on."""
    lines, line = _unpadded(lines, separator, is_padded), 1
    skip, blanks = is_padded or separator == " ", f"{separator} \t\r\n\u00a0"
    read = partial(csv.reader, delimiter=separator, skipinitialspace=skip, strict=strict)
    for text in lines:
        if skip or '"' in text:
            reader = read(chain([text], lines))
            if not is_blank(cells := _next_row(reader, line)):
                yield Row(line, cells)
            line += reader.line_num
        else:
            if text.strip(blanks):
                yield Row(line, _Unsplit(text, separator))
            line += 1


def flatten(rows: Sequence[Sequence[str]]) -> pa.Array:
    """Return all the cells, row after row."""
    unsplit = [row for row in rows if type(row) is _Unsplit]
    if not rows or len(unsplit) < len(rows):
        return pa.array(list(chain.from_iterable(rows)), TEXT)
    lines = pa.array([row.text for row in unsplit], TEXT)
    return pc.split_pattern(lines, unsplit[0].separator).flatten()


def has_padding(sample: Sequence[str], separator: str) -> bool:
    """Return whether there are spaces between quoted cells and their separators."""
    mark = re.escape(separator)
    cells = re.findall(rf'(?:^|{mark})( *)"(?:[^"]|"")*"( *)', "".join(sample), re.MULTILINE)
    return any(before or after for before, after in cells)


def _unpadded(lines: Iterable[str], separator: str, is_padded: bool) -> Iterator[str]:
    if separator == " ":
        return (line.replace("\t", " ").strip() + "\n" for line in lines)
    padding = re.compile(rf'" +(?={re.escape(separator)}|\r?$)')
    return map(partial(padding.sub, '"'), lines) if is_padded else iter(lines)


def _next_row(reader: Iterator[list[str]], line: int) -> list[str]:
    try:
        return next(reader)
    except csv.Error as error:
        raise CardcpError(
            f"the row on line {line} has a quotation mark that is stray or never closed, or too "
            f"long a cell ({error}). The file may be cut off. Correct it, or set data.separator."
        ) from None
