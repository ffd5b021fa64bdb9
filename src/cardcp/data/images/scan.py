"""Finding the images under a folder, and checking that each can be read, before any is used.

A file is read, hashed and decoded the first time that it is seen. What was learned is kept in the
user's cache under the file's name, size, inode and times, so later commands only list the folder.
"""

import io
import os
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from cardcp import files
from cardcp.data.images.collections import ImageFiles, content_key
from cardcp.data.images.decoding import ENDINGS, FAULTS, UNREADABLE, decode
from cardcp.data.images.intensity import extremes
from cardcp.errors import CardcpError
from cardcp.progress import Progress

MOST_BYTES = 2**30
MOST_FAULTS = 5  # files that an error message names
CHUNK = 1024  # files that are checked between two updates of the progress bar
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
RECORD = np.dtype([("key", np.int64), ("side", np.int64), ("extremes", np.float64, 3)])


def images_at(path: Path, progress: Progress) -> ImageFiles:
    """Return one image, or all under a folder, in the order of their paths."""
    if path.is_file():
        return checked(path.parent, [path.name], progress)
    if not (names := image_names(path)):
        raise CardcpError(f"{path} holds no images. Name a folder that does.")
    return checked(path, names, progress)


def subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in _entries(folder) if entry.is_dir())


def image_names(folder: Path, within: str = "", deep: bool = True) -> list[str]:
    """Return the paths, from `folder`, of the images in its subfolder `within`, and below it."""
    names, pending = [], [(within, frozenset[str]())]
    while pending:
        place, above = pending.pop()
        if (real := os.path.realpath(folder / place)) in above:  # a link that leads in a circle
            continue
        for entry in _entries(folder / place):
            name = f"{place}/{entry.name}" if place else entry.name
            ending = f".{entry.name.rpartition('.')[2].lower()}"
            if entry.is_dir():
                pending += [(name, above | {real})] * deep
            elif ending in ENDINGS:
                names.append(name)
            elif ending in UNREADABLE:
                raise CardcpError(
                    f"{folder / name} is in a format that cardcp does not read. Save the "
                    f"{ending} files as JPEG or PNG, or move them away."
                )
    return sorted(names)


def checked(folder: Path, names: Sequence[str], progress: Progress) -> ImageFiles:
    """Return these files as `ImageFiles`, or raise an error that names the unusable ones."""
    for name in (name for name in names if not name.isascii()):
        if name != name.encode(errors="replace").decode():
            raise CardcpError(f"The name {str(folder / name)!a} is not UTF-8. Rename it.")
    stamps = np.fromiter((_stamp(folder, name) for name in names), np.int64, len(names))
    index = _index_path(folder, names)
    records = _cached_records(index, stamps)
    if len(new := np.flatnonzero(records["side"] == 0)):
        try:
            _examine(folder, names, new, records, progress)
        finally:
            with suppress(OSError), files.atomic(index) as scratch, scratch.open("wb") as file:
                np.savez(file, stamps=stamps, records=records)
    keys, sides = (torch.from_numpy(records[field].copy()) for field in ("key", "side"))
    paths = np.array(names, np.dtypes.StringDType())
    return ImageFiles(folder, paths, keys, sides, records["extremes"])


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (
            e for e in entries if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS
        )


def _stamp(folder: Path, name: str) -> int:
    """Hash a file's name and status. Its ctime, unlike its mtime, cannot be set back."""
    status = (folder / name).stat()
    facts = name, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return content_key(ascii(facts).encode())


def _index_path(folder: Path, names: Sequence[str]) -> Path:
    """Return the cache file, which depends on the folder and on the names' common subfolder."""
    key = content_key(ascii((folder.resolve(), os.path.commonpath(names or [""]))).encode())
    return platformdirs.user_cache_path("cardcp") / "images-2" / f"{key:x}.npz"


def _cached_records(index: Path, stamps: NDArray[np.int64]) -> NDArray[Any]:
    """Return a `RECORD` for each file. Its side is 0 if the file is not known."""
    records = np.zeros(len(stamps), RECORD)
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(index) as old,
    ):
        _, here, there = np.intersect1d(stamps, old["stamps"], return_indices=True)
        records[here] = old["records"][there]
    return records


def _examine(
    folder: Path,
    names: Sequence[str],
    rows: NDArray[Any],
    records: NDArray[Any],
    progress: Progress,
) -> None:
    """Decode the files at `rows` in threads, and fill in their `records`."""
    faults: list[str] = []
    with progress("Checking", len(rows)) as advance, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for some in np.array_split(rows, 1 + len(rows) // CHUNK):
                found = pool.map(_record, [folder / names[row] for row in some])
                for row, each in zip(some, found, strict=True):
                    if isinstance(each, str):
                        faults.append(f"\n  {folder / names[row]}: {each}")
                    else:
                        records[row] = each
                advance(len(some))
                if len(faults) > MOST_FAULTS:
                    break
    if faults:
        more = "\n  and more" * (len(faults) > MOST_FAULTS)
        named = "".join(faults[:MOST_FAULTS])
        raise CardcpError(f"Some images cannot be used. Replace or remove them:{named}{more}")


def _record(path: Path) -> tuple[Any, ...] | str:
    """Return a file's `RECORD`, or what is wrong with it."""
    try:
        if path.stat().st_size > MOST_BYTES:
            return "it is larger than the limit of 1 GB"
        content = path.read_bytes()
        image, side = decode(io.BytesIO(content), 1)
        return content_key(content), side, extremes(image)
    except UnidentifiedImageError:
        return "it is empty, damaged, no image, or of a pixel type that Pillow does not read"
    except Image.DecompressionBombError:
        return "it has far more pixels than the limit"
    except FAULTS as error:
        return str(error)
