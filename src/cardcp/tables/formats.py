"""Opening a file as the format that its first bytes show, whatever its name."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from cardcp.errors import CardcpError
from cardcp.tables.delimited import open_delimited
from cardcp.tables.parquet import open_parquet
from cardcp.tables.source import Request, Source
from cardcp.tables.workbook import open_workbook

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
        return open_workbook(path, request)
    if whole:
        _check_size(path, MAX_BYTES, "Use a sample of its rows")
    return open_parquet(path, request) if start == b"PAR1" else open_delimited(path, request)


def _check_size(path: Path, limit: int, remedy: str) -> None:
    if (size := path.stat().st_size) > limit:
        raise CardcpError(f"it is {size / 1e9:.1f} GB, and the limit is {limit / 1e9:g}. {remedy}.")
