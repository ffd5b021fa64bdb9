"""Writing to a path that the user named. Only cardcp's own outputs are overwritten."""

import hashlib
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from cardcp import files
from cardcp.errors import CardcpError

ABANDONED_SECONDS = 3600  # a lease this old is dead, even if another machine's clock is off


class RefusedOutputError(CardcpError):
    """The output's path holds a file that cardcp did not write, or that was edited since."""


@contextmanager
def output_file(path: Path, command: str, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path, which becomes a command's output if the block succeeds.

    A CSV cannot be marked as ours, so each output's hash is listed in the user's cache folder. An
    output is thus still recognised after it is moved, but not after it is edited.
    """
    real = path.resolve()
    if real.is_dir():
        raise CardcpError(f"{path} is a folder. Name a file to write.")

    def check() -> None:
        if overwrite or not real.exists():
            return
        if not real.is_file() or _entry(real, command) not in _known_outputs():
            raise RefusedOutputError(
                f"{path} exists, and is not known as an unchanged output of {command}. Set output= "
                "to another file, or replace it with overwrite=true."
            )

    check()
    with partial_file(real) as scratch:
        yield scratch
        check()  # it may have been made or edited meanwhile
        if real.exists():
            shutil.copymode(real, scratch)
        with suppress(OSError):  # without a cache, the next command needs overwrite=true
            _list_path().parent.mkdir(parents=True, exist_ok=True)
            if (entry := _entry(scratch, command)) not in _known_outputs():
                with _list_path().open("ab") as stream:
                    stream.write(entry)


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """`files.atomic` for a shared folder. It also removes dead processes' scratch files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    left = path.parent.glob(f".cardcp-{files.HEX * 12}.*")
    for other in {each.with_suffix(".lock") for each in left if each.suffix in (".lock", ".tmp")}:
        with suppress(OSError):  # its writer is alive, or is another user
            if other.exists() and time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                other.unlink()
            with files.lease(other).acquire(timeout=0.1):
                other.with_suffix(".tmp").unlink(missing_ok=True)
    own = path.with_name(f".cardcp-{uuid.uuid4().hex[:12]}.lock")
    with _blaming(path), files.lease(own), files.atomic(path, own.with_suffix(".tmp")) as scratch:
        yield scratch


@contextmanager
def saved_folder(folder: Path, description: str) -> Iterator[Path]:
    """Yield a scratch folder for `save`, whose content replaces that of any earlier save."""
    ours = (files.SCRAP, f"{files.LEASE}*", ".DS_Store")
    others = [path for path in folder.glob("*") if not any(map(path.match, ours))]
    if folder.is_file() or (others and not _is_saved(files.standing(folder) / description)):
        raise CardcpError(f"{folder} holds other files. Save to a new or empty folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _blaming(folder), files.wait_for(files.lease(folder / files.LEASE)):
            files.remove_scraps(folder, under="")
            with files.atomic(folder) as scratch:
                yield scratch
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """If a lock file cannot be made, name the user's `path` in the error instead."""
    try:
        yield
    except OSError as error:
        if str(error.filename).endswith(".lock"):
            error.filename = str(path)
        raise


def _is_saved(description: Path) -> bool:
    """Whether `save` wrote it. A calibrator with a sampler belongs to a run or an estimator."""
    with suppress(CardcpError):
        content = files.read_json(description)
        return "format_version" in content and "sampler" not in content
    return False


def _list_path() -> Path:
    return platformdirs.user_cache_path("cardcp") / "outputs.txt"


def _known_outputs() -> bytes:
    return _list_path().read_bytes() if _list_path().is_file() else b""


def _entry(file: Path, command: str) -> bytes:
    with file.open("rb") as stream:
        return f"{hashlib.file_digest(stream, 'sha256').hexdigest()[:32]} {command}\n".encode()
