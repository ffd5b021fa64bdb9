"""Where data sets are kept on disk, and downloading one.

pooch does not do this job: only their owner can read its files, which breaks a shared data root. It
unpacks a `.gz` that is served with `Content-Encoding: gzip`, and cannot check a zip's members.
"""

import hashlib
import http.client
import os
import urllib.request
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from cardcp.data.number_files import DAMAGE
from cardcp.errors import CardcpError
from cardcp.outputs import partial_file

if TYPE_CHECKING:
    from cardcp.data.base import Data

TIMEOUT = 20  # seconds of silence before a download is given up

Checksum = str | Mapping[str, str | None]
"""A file's SHA-256, or those of a zip archive's members. For None, only the CRC is checked."""


def data_folders(root: str | None) -> tuple[Path, Path]:
    """Return the data root, and the user's cache, which is used if the root is read-only."""
    cache = platformdirs.user_cache_path("cardcp")
    return Path(root or os.environ.get("CARDCP_DATA") or cache).expanduser(), cache


def locate(
    data: "Data", file: str, members: Sequence[str], url: str, checksum: Checksum
) -> list[Path]:
    """Return an archive's `members` if they lie unpacked, or else the one `file`.

    `file` is a place under `data.root`, and is downloaded if it is missing. `data.path` may name
    it, or any folder on the way to it.
    """
    *place, name = Path(file).parts
    if data.path is None:
        folders = [folder.joinpath(*place) for folder in data_folders(data.root)]
    elif Path(data.path).is_dir():
        folders = [Path(data.path, *place[i:]) for i in range(len(place) + 1)]
    else:
        return [Path(data.path)]
    for folder in folders:
        if paths := files_in(folder, members) or files_in(folder, [name]):
            return paths
    if data.path is not None:
        wanted = f"{name}, or all of {', '.join(members)}" if members else name
        raise CardcpError(f"{data.path} does not hold {wanted}. Point data.path at the file.")
    return [download(data, file, url, checksum)]


def files_in(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return all these files, or none. Each may be gzipped, or lie outside its subfolder."""
    paths = []
    for name in names:
        forms = (folder / each for each in (name, Path(name).name, f"{Path(name).name}.gz"))
        paths += [path for path in forms if path.is_file()][:1]
    return paths if len(paths) == len(names) else []


def download(data: "Data", file: str, url: str, checksum: Checksum) -> Path:
    """Fetch a missing `file` into the data root. It appears only when its checksum is right."""
    home, cache = data_folders(data.root)
    nearest = next(parent for parent in (home / file).absolute().parents if parent.exists())
    if (path := (home if os.access(nearest, os.W_OK) else cache) / file).exists():
        return path
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT) as response,
            partial_file(path) as scratch,
        ):
            with (
                scratch.open("wb") as stream,
                data.progress("Download", getattr(response, "length", None)) as advance,
            ):
                while chunk := response.read(1 << 16):
                    advance(stream.write(chunk))
            if not _intact(scratch, checksum):
                raise ValueError("wrong checksum: it was cut short, or is something else")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CardcpError(
            f"{path.name} is missing, and {url} cannot be reached or saved "
            f"({getattr(error, 'reason', error)}).\n"
            f"Fetch it yourself and save it as {path}, or point data.path at a copy."
        ) from error
    return path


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
