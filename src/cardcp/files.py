"""Writing files whole or not at all, and reading back the versioned ones."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cardcp.errors import CardcpError

FORMAT_VERSION = 3
ASIDE = ".cardcp-old"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _hidden_beside(path)
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
        if scratch.is_dir() and path.exists():  # a rename cannot replace a folder
            _recover(path)
            _previous(path).parent.mkdir()
            path.rename(_previous(path))
        scratch.replace(path)
    except OSError as error:
        if error.filename and scratch.name in str(error.filename):  # a name that no user knows
            error.filename = str(path)
        raise
    finally:
        _recover(path)
        remove(scratch)


def standing(path: Path) -> Path:
    """Return where to read a folder: aside, if `atomic` is replacing it, or was killed doing so."""
    return _previous(path) if not path.exists() and _previous(path).exists() else path


def folders_in(parent: Path) -> list[Path]:
    """Return the folders that are `standing` in one, by name."""
    names = {path.name for pattern in ("[!.]*", f".*{ASIDE}/*") for path in parent.glob(pattern)}
    return [path for name in sorted(names) if (path := standing(parent / name)).is_dir()]


def remove(path: Path) -> None:
    """Remove a file or folder, if it exists. No reader ever sees part of a folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_hidden_beside(path)))
    else:
        path.unlink(missing_ok=True)


def remove_scraps(folder: Path) -> None:
    """Remove what killed processes were writing. No other process may be at work in the folder."""
    for aside in list(folder.rglob(f".*{ASIDE}/*")):
        _recover(aside.parents[1] / aside.name)
    for path in list(folder.rglob(f".{'[0-9a-f]' * 12}.tmp")):
        remove(path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], *, indent: int | None = 2) -> None:
    """Write standard JSON atomically, with null for numbers that are infinite or undefined."""
    write_text(path, json.dumps(_finite(content), indent=indent, ensure_ascii=False) + "\n")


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


def _previous(path: Path) -> Path:
    return path.parent / f".{path.name[:50]}{ASIDE}" / path.name


def _recover(path: Path) -> None:
    """Put back a folder that was moved aside, unless its successor has arrived."""
    if standing(path) != path:
        _previous(path).rename(path)
    if _previous(path).parent.exists():
        remove(_previous(path).parent)


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
