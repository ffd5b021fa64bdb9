"""Opening a text file, which may be compressed, in the encoding that it was saved in."""

import codecs
import gzip
import io
import math
import re
import string
from functools import partial
from itertools import filterfalse
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from cardcp.errors import CardcpError

MAX_LINE = 1 << 24
_WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_MARKS = "[\r\n\t,;|]"


def open_binary(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def detect_encoding(stream: io.BufferedIOBase, trained: str | None = None) -> str:
    """Return a Unicode encoding, or Windows-1252, or the training file's in its place."""
    sample = stream.read(128)
    stream.seek(0)
    if b"\0" in sample and (wide := _best(sample, _WIDE)):
        # A stray NUL is not UTF-16, in which the separators and line ends would vanish.
        marks = len(re.findall(_MARKS, str(wide))), len(re.findall(_MARKS.encode(), sample))
        if wide.bom or 3 * marks[0] >= 2 * marks[1]:
            return codecs.lookup(wide.encoding).name
    # The others agree on ASCII, so the first line beyond it is the sample.
    sample = next(filterfalse(bytes.isascii, iter(partial(stream.readline, MAX_LINE), b"")), b"")
    found = _best(
        sample, ["utf-8", trained if trained and "utf" not in trained.lower() else "cp1252"]
    )
    if not found:
        raise CardcpError(
            "it is not a table in a known encoding. Save it as UTF-8, or set data.encoding."
        )
    return codecs.lookup(found.encoding).name


def _best(sample: bytes, encodings: list[str]) -> CharsetMatch | None:
    """The library ranks for prose, and would take rows of numbers for Chinese."""
    found = from_bytes(sample, threshold=math.inf, cp_isolation=encodings)
    return max(found, key=_ascii_share, default=None)


def _ascii_share(match: CharsetMatch) -> float:
    return sum(map(str(match).count, string.printable)) / (len(str(match)) or 1)
