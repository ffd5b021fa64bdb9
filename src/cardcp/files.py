"""Atomic writes that keep the user's own files, locks, and the reading of versioned JSON.

An existing folder is never replaced, since the user may keep files in it, or be working in it.
Its new content is written to a scratch folder, which one rename turns into the subfolder `NEW`.
Readers use `NEW` until all its files have been linked into the folder itself. If the writer is
killed before that, the next writer finishes the job.
"""

import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLease, Timeout

from cardcp.errors import CardcpError

FORMAT_VERSION = 3
NEW, LEASE = ".cardcp-new", ".cardcp-lease.lock"
LEASE_SECONDS = 60  # a lease that is not renewed for this long may be taken by another process
HEX = "[0-9a-f]"
SCRAP = f".{HEX * 12}.tmp"  # the glob of scratch files and folders
# Each description file, and the files that cardcp writes with it. All others are the user's.
LAYOUT = {
    "config.yaml": (
        "report.html",
        "evaluation/*/calibration/*/rows.safetensors",
        "evaluation/*/rows.safetensors",
        "calibration/*/calibrator.json",
        *("metrics.json", "rows.safetensors", "model/model.json", "trained_on.safetensors"),
        f"cache/*-{HEX * 24}.npy",
        *(f"checkpoints/{stage}/last.ckpt" for stage in ("prior", "refit", "diffusion")),
        *(f"logs/{stage}.csv" for stage in ("prior", "refit", "diffusion")),
    ),
    "estimator.json": (
        "calibration/*/calibrator.json",
        "model/model.json",
        "trained_on.safetensors",
    ),
    "predictor.json": ("calibration/*/calibrator.json", "model/model.json"),
    "calibrator.json": ("rows.safetensors", "fold[0-9]*/model.json", "calibrator.safetensors"),
    "model.json": ("weights.safetensors",),
    "rows.safetensors": ("metrics.json",),
}


@contextmanager
def atomic(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch or _scrap_in(path if path.is_dir() else path.parent)
    try:
        yield scratch
        for file in _files_in(scratch) if scratch.is_dir() else [scratch]:
            _flush(file)
        if scratch.is_dir() and path.is_dir():
            switch(path, scratch)
        else:
            scratch.replace(path)
    except OSError as error:
        if error.filename and scratch.name in str(error.filename):  # hide the scratch name
            error.filename = str(path)
        raise
    finally:
        remove(scratch)


def switch(folder: Path, new: Path) -> None:
    """Replace what cardcp wrote in a folder by the content of `new`, and keep all else."""
    _finish_switch(folder)
    if not (name := _description_in(new)) or not (folder / name).exists():
        for file in _files_in(new):
            check_free(folder / file.relative_to(new))
    new.rename(folder / NEW)
    _finish_switch(folder)


def standing(folder: Path) -> Path:
    """Return where to read a folder's content: its `NEW` subfolder during an unfinished switch."""
    return folder / NEW if (folder / NEW).is_dir() else folder


def folders_in(parent: Path) -> list[Path]:
    """Return the subfolders that are not hidden, sorted by name."""
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        raise CardcpError(f"{path} is not cardcp's, and would be replaced. Move or rename it.")


def written(description: Path) -> Iterator[Path]:
    """Yield the files that `LAYOUT` lists for this file, recursively, and then the file itself."""
    if description.is_file():
        for pattern in LAYOUT.get(description.name, ()):
            for path in sorted(description.parent.glob(pattern)):
                yield from written(path)
        yield description


def remove_written(description: Path) -> None:
    """Remove the `written` files, and the subfolders that they leave empty."""
    for path in list(written(description)):
        _remove_from(description.parent, path)


def duplicate(file: Path, path: Path) -> None:
    """Hard-link `file` at `path`, or copy it if the file system has no hard links."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.hardlink_to(file)
    except OSError:
        _flush(Path(shutil.copyfile(file, path)))


def remove(path: Path) -> None:
    """Remove a file, or a folder that is wholly cardcp's. No reader ever sees part of a folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_scrap_in(path.parent)))
    else:
        path.unlink(missing_ok=True)


def remove_scraps(folder: Path, under: str = "**/") -> None:
    """Tidy up after killed processes. No other process may be at work in the folder."""
    for path in list(folder.glob(under + SCRAP)):
        remove(path)
    for path in list(folder.glob(under + NEW)):
        _finish_switch(path.parent)


def lease(path: Path, on_loss: Callable[[Any], None] | None = None) -> SoftFileLease:
    """Return a lock that needs no `flock`, and expires if its holder dies, on any machine."""
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, on_compromise=on_loss)


def wait_for(lock: SoftFileLease) -> AbstractContextManager[Any]:
    """Acquire a lease. A killed process may leave an empty one that never expires: delete that."""
    while True:
        with suppress(Timeout):
            return lock.acquire(timeout=2 * LEASE_SECONDS)
        with suppress(FileNotFoundError):
            if not (path := Path(lock.lock_file)).stat().st_size:
                path.unlink()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write standard JSON atomically, with null for numbers that are infinite or undefined."""
    write_text(path, json.dumps(_finite(content), indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, ValueError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def check_version(path: Path, content: Any) -> dict[str, Any]:
    """Return the content of a stored file, if this release can read its format."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise damaged(path, "it has no format_version")
    if version > FORMAT_VERSION:
        raise CardcpError(
            f"{path} has format {version}, and this cardcp reads formats up to {FORMAT_VERSION}. "
            "Upgrade cardcp."
        )
    return content


def damaged(path: Path, reason: object) -> CardcpError:
    """Return the error for a stored file that cannot be read."""
    detail = " ".join(str(reason).split())[:200]
    return CardcpError(
        f"{path} is missing or damaged ({detail}). Restore it from a copy, "
        "or make it again with overwrite=true."
    )


def _finish_switch(folder: Path) -> None:
    """Put the files of `NEW` in their places. A kill at any point is safe: call it again."""
    if not (new := folder / NEW).is_dir():
        return
    if name := _description_in(new):
        for path in list(written(folder / name)):
            if path != folder / name:  # keep the description, which marks the rest as ours
                _remove_from(folder, path)
    for file in sorted(_files_in(new), reverse=True):  # a model's description after its weights
        duplicate(file, folder / file.relative_to(new))
    remove(new)


def _description_in(folder: Path) -> str | None:
    return next((name for name in LAYOUT if (folder / name).exists()), None)


def _remove_from(folder: Path, path: Path) -> None:
    """Remove a file and its emptied parents. Stop at a symlink, whose target may be shared."""
    inner = [folder / each for each in path.relative_to(folder).parents[:-1]]
    next((each for each in reversed(inner) if each.is_symlink()), path).unlink(missing_ok=True)
    for each in inner:
        with suppress(OSError):  # the folder is not empty
            each.rmdir()


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _flush(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _scrap_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex[:12]}.tmp"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
