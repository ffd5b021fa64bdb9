"""The strict reader for published files, which hold only numbers.

`cardcp.tables` would guess at titles, gaps and kinds, where here any surprise is damage. pandas'
`read_csv` fills up short lines, and no one call of it reads floats exactly in every version.
"""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.errors import CardcpError
from cardcp.tables.encoding import detect_encoding

DAMAGE = (ValueError, EOFError, KeyError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)
REMEDY = "Replace the file with a whole copy, or point data.path at one."


def read_numbers(path: Path, columns: Sequence[str], member: str | None = None) -> pd.DataFrame:
    """Read a file of numbers that are parted by white space, commas or semicolons.

    Args:
        path: A text file, which may be gzipped, or a zip archive.
        columns: The columns that every line must have. A header may name them, in any order.
        member: The file to read, if `path` is a zip archive.
    """
    try:
        with open_bytes(path, member) as raw:
            encoding = detect_encoding(io.BytesIO(raw.read(4096)))
            raw.seek(0)
            values = _parse(io.TextIOWrapper(raw, encoding, errors="replace"), columns)
    except DAMAGE as error:
        raise CardcpError(f"{path} is cut off or damaged: {error}. {REMEDY}") from error
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise CardcpError(f"{path} has no finite {columns[column]} in row {row + 1}. {REMEDY}")
    return pd.DataFrame(values, columns=list(columns))


@contextmanager
def open_bytes(path: Path, member: str | None) -> Iterator[Any]:
    """Open a plain or gzipped file, or one member of a zip archive."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(member or path.stem) as raw:
            yield raw
    else:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file


def _parse(stream: TextIO, columns: Sequence[str]) -> NDArray[np.float64]:
    """Parse with NumPy, but say which line is wrong in words of our own."""
    number, line = 0, ""

    def filled_lines() -> Iterator[str]:
        nonlocal number, line
        for number, line in enumerate(stream, 1):  # noqa: B007  (the error below reads both)
            if text := line.lstrip("\ufeff").replace('"', "").rstrip(",; \t\n"):
                yield text

    lines = filled_lines()
    if (first := next(lines, None)) is None:
        raise ValueError("it is empty")
    delimiter = next((mark for mark in ";," if mark in first), None)
    fields = [field.strip().lower() for field in first.split(delimiter)]
    names = [name.lower() for name in columns]
    is_header = set(names) <= set(fields)
    width = len(fields) if is_header else len(names)
    try:
        first = next(lines) if is_header else first
        if len(first.split(delimiter)) != width:  # NumPy holds the other lines to this one
            raise ValueError
        rows: Iterator[str] = chain([first], lines)
        if delimiter == ";":  # which is used where the comma is the decimal mark
            rows = (row.replace(",", ".") for row in rows)
        values = np.loadtxt(rows, delimiter=delimiter, ndmin=2, comments=None)
    except (ValueError, StopIteration):
        fault = f"line {number} should hold {width} numbers, but reads {line.strip()[:60]!r}"
        raise ValueError(fault) from None
    return values[:, [fields.index(name) for name in names]] if is_header else values
