"""Where data sets are kept on disk, and downloading one.

pooch does not do this job: only their owner can read its files, which breaks a shared data root. It
unpacks a `.gz` that is served with `Content-Encoding: gzip`, and cannot check a zip's members.
"""

import hashlib
import http.client
import os
import urllib.request
import zipfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from cardcp.data.number_files import DAMAGE
from cardcp.errors import CardcpError
from cardcp.outputs import partial_file
from cardcp.progress import Progress

TIMEOUT = 20  # seconds of silence before a download is given up

Checksum = str | Mapping[str, str | None]
"""A file's SHA-256, or those of a zip archive's members. For None, only the CRC is checked."""


def data_folders(root: str | None) -> tuple[Path, Path]:
    """Return the data root, and the user's cache, which is used if the root is read-only."""
    cache = platformdirs.user_cache_path("cardcp")
    return Path(root or os.environ.get("CARDCP_DATA") or cache).expanduser(), cache


def destination(root: str | None, file: str) -> Path:
    """Return where to download `file` to."""
    home, cache = data_folders(root)
    nearest = next(parent for parent in (home / file).absolute().parents if parent.exists())
    return (home if os.access(nearest, os.W_OK) else cache) / file


def download(url: str, path: Path, checksum: Checksum, progress: Progress) -> None:
    """Fetch `url` to `path`, which appears only when its checksum is right."""
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT) as response,
            partial_file(path) as scratch,
        ):
            with (
                scratch.open("wb") as file,
                progress("Download", getattr(response, "length", None)) as advance,
            ):
                while chunk := response.read(1 << 16):
                    advance(file.write(chunk))
            if not _intact(scratch, checksum):
                raise ValueError("wrong checksum: it was cut short, or is something else")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CardcpError(
            f"{path.name} is missing, and {url} cannot be reached or saved "
            f"({getattr(error, 'reason', error)}).\n"
            f"Fetch it yourself and save it as {path}, or point data.path at a copy."
        ) from error


def _intact(path: Path, checksum: Checksum) -> bool:
    if isinstance(checksum, str):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == checksum
    try:
        with zipfile.ZipFile(path) as archive:
            return all(
                expected in (None, hashlib.sha256(archive.read(member)).hexdigest())
                for member, expected in checksum.items()
            )
    except DAMAGE:
        return False
