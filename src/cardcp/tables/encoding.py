"""Opening a text file, which may be compressed, in the encoding that it was saved in."""

import codecs
import gzip
import io
import math
import string
from functools import partial
from itertools import filterfalse
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from cardcp.errors import CardcpError

MAX_LINE = 1 << 24


def open_binary(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def detect_encoding(stream: io.BufferedIOBase, trained: str | None = None) -> str:
    """Return a Unicode encoding, or Windows-1252, or the training file's in its place."""
    sample, encodings = stream.read(128), ["utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    stream.seek(0)
    if b"\0" not in sample:  # the others agree on ASCII, so the first line beyond it is the sample
        lines = iter(partial(stream.readline, MAX_LINE), b"")
        sample = next(filterfalse(bytes.isascii, lines), b"")
        encodings = ["utf-8", trained if trained and "utf" not in trained.lower() else "cp1252"]
    # The library ranks for prose, and would take rows of numbers for Chinese.
    found = from_bytes(sample, threshold=math.inf, cp_isolation=encodings)
    if not found:
        raise CardcpError(
            "it is not a table in a known encoding. Save it as UTF-8, or set data.encoding."
        )
    return codecs.lookup(max(found, key=_ascii_share).encoding).name


def _ascii_share(match: CharsetMatch) -> float:
    return sum(map(str(match).count, string.printable)) / (len(str(match)) or 1)
