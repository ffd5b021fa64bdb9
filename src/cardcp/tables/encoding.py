"""Opening a text file, which may be compressed, in the encoding that it was saved in."""

import codecs
import gzip
import io
import re
from pathlib import Path

from cardcp.errors import CardcpError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK = 1 << 20


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """Open a file past any byte-order mark, with its line ends as they are."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    return io.TextIOWrapper(_open(path), "utf-8-sig" if is_utf8 else encoding, newline="")


def guess_encoding(path: Path, trained: str | None) -> str:
    """Return the marked encoding, or UTF-8 if it fits, or a Windows one."""
    with _open(path) as stream:
        start = stream.read(4096)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for encoding, high, low in ("utf-16-le", 1, 0), ("utf-16-be", 0, 1):
        if start[high::2].count(0) > len(start) / 4 and 0 not in start[low::2]:
            return encoding
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", start)) > len(start) / 50:
        raise CardcpError("it is not a table. Save it as CSV, Excel or Parquet.")
    if _is_utf8(path):
        return "utf-8"
    return trained if trained and not trained.lower().startswith("utf") else "cp1252"


def undecodable(path: Path, encoding: str) -> CardcpError:
    """Return the error for a file that is not in this encoding, with the first line at fault."""
    with io.TextIOWrapper(_open(path), encoding, errors="replace") as stream:
        try:
            line = next((n for n, text in enumerate(stream, 1) if "\ufffd" in text), 1)
        except UnicodeError:
            line = 1
    return CardcpError(
        f"line {line} is not {encoding} text. Save the file as UTF-8, or set data.encoding."
    )


def _is_utf8(path: Path) -> bool:
    """Return whether the accents are mostly UTF-8's, so that a damaged file is not Windows'."""
    good = bad = 0
    with io.TextIOWrapper(_open(path), "utf-8", errors="replace", newline="") as stream:
        while good + bad < 1000 and (text := stream.read(_BLOCK)):
            if not text.isascii():
                faults = text.count("\ufffd")
                bad += faults
                good += len(text) - len(text.encode("ascii", "ignore")) - faults
    return 4 * good >= bad


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")
