"""Opening a text file, which may be compressed, in the encoding that it was saved in."""

import codecs
import gzip
import io
from functools import partial
from itertools import filterfalse
from pathlib import Path

import chardet

MAX_LINE = 1 << 24
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be"]  # without a byte-order mark


def open_binary(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def detect_encoding(stream: io.BufferedIOBase, trained: str | None = None) -> str:
    """Return a Unicode encoding if the file has one, and otherwise Windows-1252.

    If the training file's encoding, `trained`, was not Unicode, it replaces Windows-1252. A file
    that is not text is reported as UTF-8, so that reading it fails with a line number.
    """
    is_wide = b"\0" in stream.readline(MAX_LINE)  # a NUL in a later line is damage
    stream.seek(0)
    # UTF-8 and Windows-1252 agree on ASCII, so their sample is the first line with anything else.
    lines = filterfalse(bytes.isascii, iter(partial(stream.readline, MAX_LINE), b""))
    sample = stream.read(4096) if is_wide else next(lines, b"")
    allowed = ENCODINGS + UNMARKED if is_wide else ENCODINGS
    found = chardet.detect(sample, max_bytes=MAX_LINE, include_encodings=allowed)
    name = codecs.lookup(found["encoding"] or "utf-8").name.removesuffix("-sig")
    return trained if name == "cp1252" and trained and "utf" not in trained.lower() else name
