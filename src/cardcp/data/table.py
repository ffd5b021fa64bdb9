"""A table of numbers with named columns, and the reader for files that hold one."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, TextIO

import numpy as np
from numpy.typing import NDArray

from cardcp.errors import CardcpError


@dataclass(frozen=True)
class Table:
    """Values of shape (rows, columns)."""

    columns: Sequence[str]
    values: NDArray[np.float64]


def read_numbers(path: Path, columns: Sequence[str], member: str | None = None) -> Table:
    """Read a file of numbers with no header, parted by white space, commas or semicolons.

    Args:
        path: A text file, which may be gzipped, or a zip archive.
        columns: The names of the columns that every line must have.
        member: The file to read, if `path` is a zip archive.
    """
    remedy = "Replace the file with a whole copy, or point data.path at one."
    try:
        with _open_text(path, member) as stream:
            values = _parse(stream, len(columns))
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as e:
        raise CardcpError(f"{path} is cut off or damaged: {e}. {remedy}") from e
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise CardcpError(f"{path} has no finite {columns[column]} in row {row + 1}. {remedy}")
    return Table(columns, values)


@contextmanager
def _open_text(path: Path, member: str | None) -> Iterator[TextIO]:
    def decoded(raw: IO[bytes] | gzip.GzipFile) -> TextIO:
        utf16 = raw.read(2) in (b"\xff\xfe", b"\xfe\xff")
        raw.seek(0)
        return io.TextIOWrapper(raw, encoding="utf-16" if utf16 else "utf-8-sig", errors="replace")

    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(member or path.stem) as raw:
            yield decoded(raw)
    else:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield decoded(file)


def _parse(stream: TextIO, width: int) -> NDArray[np.float64]:
    """Parse with NumPy, but say which line is wrong in words of our own."""
    number, line = 0, ""

    def lines() -> Iterator[str]:
        nonlocal number, line
        for number, line in enumerate(stream, 1):  # noqa: B007  (the error below reads both)
            fields = line.replace(",", " ").replace(";", " ").replace('"', " ").split()
            # A decimal comma or an empty field changes the count, so neither is ever misread.
            if fields and (len(fields) != width or re.search(r"[,;]\s*[,;]\s*[^,;\s]", line)):
                raise ValueError
            if fields:
                yield " ".join(fields)

    rows = lines()
    try:
        return np.loadtxt(chain([next(rows)], rows), ndmin=2, comments=None)
    except StopIteration:
        raise ValueError("it is empty") from None
    except ValueError:
        shown = line.strip()[:60]
        raise ValueError(
            f"line {number} should hold {width} numbers, but reads {shown!r}"
        ) from None
