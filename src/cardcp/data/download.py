"""Finding a data set's file on disk, or fetching it whole."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

import platformdirs

from cardcp.errors import CardcpError
from cardcp.files import atomic
from cardcp.progress import Progress

TIMEOUT = 20  # seconds of silence before a download is given up


def find_or_download(
    root: str | None, file: str, url: str, sha256: str, progress: Progress
) -> Path:
    """Return the path of `file` under the data root, or else in the user's cache.

    A missing file is downloaded into the root, or into the cache if the root is read-only.
    """
    cache = platformdirs.user_cache_path("cardcp")
    home = Path(root or os.environ.get("CARDCP_DATA") or cache).expanduser()
    for folder in (home, cache):
        if (folder / file).is_file():
            return folder / file
    path = (home if _writable(home / file) else cache) / file
    download(url, path, sha256, progress)
    return path


def download(url: str, path: Path, sha256: str, progress: Progress) -> None:
    """Fetch `url` to `path`, which appears only when its checksum is right."""
    remedy = f"Fetch it yourself and save it as {path}, or point data.path at a copy."
    try:
        response = urllib.request.urlopen(url, timeout=TIMEOUT)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise CardcpError(
            f"{path.name} is missing, and {url} cannot be reached ({reason}).\n{remedy}"
        ) from error

    digest, length = hashlib.sha256(), response.headers.get("Content-Length", "")
    bar = progress("Download", int(length) if length.isdigit() else None)
    with response, atomic(path) as scratch, scratch.open("wb") as file, bar as advance:
        while True:
            try:
                chunk = response.read(1 << 16)
            except (OSError, http.client.HTTPException) as error:
                raise CardcpError(
                    f"The download of {url} broke off ({error}).\n{remedy}"
                ) from error
            if not chunk:
                break
            file.write(chunk)
            digest.update(chunk)
            advance(len(chunk))
        if digest.hexdigest() != sha256:
            raise CardcpError(
                f"The download of {url} has the wrong checksum: it was cut short, or the server "
                f"sent something else.\n{remedy}"
            )


def _writable(path: Path) -> bool:
    return os.access(next(parent for parent in path.absolute().parents if parent.exists()), os.W_OK)
