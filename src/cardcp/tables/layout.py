"""Finding the table among the rows of a text file or a sheet: title, header and footer."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from cardcp.errors import CardcpError
from cardcp.tables.cells import spell, tidy
from cardcp.tables.dates import CLOCK, DATE
from cardcp.tables.levels import TRUTH
from cardcp.tables.missing import AMONG_VALUES
from cardcp.tables.numbers import NUMBER
from cardcp.tables.source import Request
from cardcp.tables.spelling import fold

HEAD_ROWS = 100
_FOOTER_ROWS = 12
_VALUE = re.compile(f"{NUMBER}|{DATE}|{CLOCK}|{TRUTH}")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt):?")
_NOTE = re.compile(r"(?i)(sources?|notes?) ?:|(generated|exported) |[#*©] |\(?\d+ rows?\b|```")


class Row(NamedTuple):
    line: int
    cells: Sequence[Any]

    @property
    def texts(self) -> list[str]:
        return [tidy(spell(cell)) for cell in self.cells]

    @property
    def filled(self) -> list[str]:
        return [text for text in self.texts if text]


def is_blank(cells: Iterable[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def is_value(text: str) -> bool:
    """Return whether text is a number, a date, a time, true or false."""
    return bool(_VALUE.fullmatch(text))


def find_start(head: Sequence[Row], request: Request) -> tuple[int, bool]:
    """Return which of a file's first rows starts the table, and whether it is a header."""
    header = request.dialect.header
    if not isinstance(header, bool | None):
        if header not in (lines := [row.line for row in head]):
            raise CardcpError(
                f"data.header is {header}, but no row starts on that line. "
                "Set it to the number of the line that names the columns, from 1."
            )
        return lines.index(header), True
    if request.names and header is not False:
        found = [len(request.names.intersection(map(fold, row.texts))) for row in head]
        if any(found):
            best = [n for n, count in enumerate(found) if count == max(found)]
            return max(best, key=lambda n: len(head[n].filled)), True
    start = _below_titles(head)
    if header is None:
        header = _is_header(head[start], head[start + 1 :], request.trained.header is False)
    return start, header


def is_units(body: Sequence[Row], missing: Sequence[str]) -> bool:
    """Return whether the first row below the header holds units, such as kg above numbers.

    Such a row has no value, and no word that recurs below it. If the row also has a word in a
    column of words, it needs two units, since one may be a typing error.
    """
    if len(body) < 2 or any(map(is_value, body[0].filled)):
        return False
    cells = [(text, below) for text, below in _columns(body[0], body[1:]) if text]
    if all(text == "-" and text not in (*below, *missing) for text, below in cells):
        return True
    words = [(text, below) for text, below in cells if _is_word(text) and text not in missing]
    units = sum(_are_values(below) for _, below in words)
    return units > min(len(words) - units, 1) and not any(text in below for text, below in words)


def above_footer(rows: Iterable[Row], width: int, footer: list[int]) -> Iterator[Row]:
    """Yield the rows but for notes and totals at the end, whose lines are put in `footer`."""
    last: deque[Row] = deque()
    for row in rows:
        last.append(row)
        if len(last) > HEAD_ROWS:
            yield last.popleft()
    tail = list(last)
    end = _footer_start(tail, width) if width > 1 else len(tail)
    footer[:] = [row.line for row in tail[end:]]
    yield from tail[:end]


def _below_titles(head: Sequence[Row]) -> int:
    """Return the index of the first row below any titles, comments and lines of metadata."""
    filled = [row.filled for row in head]
    usual = sorted(map(len, filled))[3 * len(head) // 4]
    start = next((n for n, row in enumerate(head) if not _is_title(row, usual)), 0)
    for row, below in pairwise(filled[start:]):
        if not row[0].startswith("# ") or any(map(is_value, below)):
            break
        start += 1
    named = [not any(map(is_value, texts)) for texts in filled[:30]]
    for n in range(start + 1, len(named) - 1):
        if not _is_word(filled[n - 1][0]):
            break
        is_widest = all(len(texts) < len(filled[n]) for texts in filled[start:n])
        is_apart = head[n].line - head[n - 1].line > head[n + 1].line - head[n].line
        is_full = len(filled[n]) >= usual and all(map(_is_word, filled[n]))
        if is_full and not any(named[n + 1 :]) and (is_widest or is_apart):
            return n
    return start


def _is_title(row: Row, usual: int) -> bool:
    filled = row.filled
    if len(filled) >= usual or (row.texts[0] == "" and len(row.cells) == usual == 2):
        return False
    is_sparse = 2 * len(filled) <= usual and _is_word(filled[0])
    return is_sparse or len(row.cells) == 1 or filled[0].startswith("# ")


def _is_header(first: Row, body: Sequence[Row], expect_none: bool) -> bool:
    """Return whether the row has words above values or, in a table of words, unrepeated words."""
    if not body:
        return not expect_none and not any(map(is_value, first.filled))
    columns = _columns(first, body)
    above_values = [name for name, cells in columns if _are_values(cells)]
    if any(map(_is_word, above_values)):
        return True
    if expect_none:
        return False
    if not above_values or not any(map(is_value, first.filled)):
        return 2 * sum(name in cells for name, cells in columns if name) < len(first.filled)
    return _is_header_of_numbers(first, body)


def _columns(first: Row, body: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Return each cell of a row, with the cells below it."""
    rows = [row.texts for row in body]
    return [(text, [row[n] for row in rows if n < len(row)]) for n, text in enumerate(first.texts)]


def _is_header_of_numbers(first: Row, body: Sequence[Row]) -> bool:
    """Return whether the row is pandas' header 0, 1, 2, …

    Other evenly rising numbers, and years, may be a header or data, so they are refused.
    """
    is_run = _counts_upwards(first) and not _counts_upwards(body[0])
    if not is_run and (not _is_years(first) or any(map(_is_years, body))):
        return False
    if first.filled == [str(n) for n in range(len(first.filled))]:
        return True
    raise CardcpError(
        f"line {first.line} starts {', '.join(first.filled[:4])}, which may be names or values. "
        "Set data.header=true or data.header=false."
    )


def _counts_upwards(row: Row) -> bool:
    values = list(filter(is_value, row.filled))
    if len(values) < 3 or not all(text.isdecimal() for text in values):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(values)}
    return len(steps) == 1 and min(steps) > 0


def _is_years(row: Row) -> bool:
    return all(re.fullmatch(r"(19|20)\d\d", text) for text in row.filled if is_value(text))


def _are_values(texts: Iterable[str]) -> bool:
    present = [text for text in texts if text and text not in AMONG_VALUES]
    return 2 * sum(map(is_value, present)) > len(present)


def _is_word(text: str) -> bool:
    return bool(text) and text not in AMONG_VALUES and not is_value(text)


def _footer_start(tail: Sequence[Row], width: int) -> int:
    """Return the index at which the closing notes and totals start, or the number of rows."""
    end = len(tail)
    for n in range(len(tail) - 1, max(len(tail) - 1 - _FOOTER_ROWS, 0), -1):
        filled = tail[n].filled
        is_apart = n > 1 and tail[n].line - tail[n - 1].line > tail[n - 1].line - tail[n - 2].line
        is_remark = len(filled) == 1 and " " in filled[0] and _is_word(filled[0])
        is_note = is_remark and (is_apart or len(tail[n].cells) == 1 or _NOTE.match(filled[0]))
        is_cited = len(tail[n].cells) < width and _NOTE.match(tail[n].texts[0])
        if is_note or is_cited or _is_total(tail[n], tail[:n]):
            end = n
        elif not is_remark:
            break
    return end


def _is_total(row: Row, above: Sequence[Row]) -> bool:
    label, *rest = row.filled or [""]
    if len(above) < 2 or not _TOTAL.fullmatch(label) or any(map(_is_word, rest)):
        return False
    return not any(label in other.cells for other in above)
