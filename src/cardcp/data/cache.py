"""Caching a frozen network's outputs for each row. Large ones go to disk, to bound memory."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from cardcp.batch import Batch
from cardcp.data.loaders import ALONE, InOrder
from cardcp.files import atomic
from cardcp.progress import Progress, silent
from cardcp.ranks import Ranks

DTYPE = np.dtype("<f4")
IN_MEMORY = 2**22  # numbers. More go to a temporary file


@dataclass(frozen=True)
class Cache:
    """Collects one pass over a loader into a `Batch` that every rank can index by row.

    Attributes:
        folders: Where cache files are looked for. New ones go into the first.
    """

    folders: tuple[Path, ...] = ()
    ranks: Ranks = ALONE
    progress: Progress = silent

    def rows(
        self,
        loader: Iterable[Batch],
        function: Callable[[Any], Tensor] | None = None,
        name: Callable[[], str] | None = None,
    ) -> Batch:
        """Return the loader's rows, with `function(x)` of shape (n, any) in place of each x.

        A user's loader may be sorted, and models take the first rows as a sample. So its rows come
        back shuffled, as a table's are already.

        Args:
            name: Returns a hash of all that the result depends on. The result is then kept in a
                file of that name, which is never stale, and which any run may use.
        """
        known = loader.rows if isinstance(loader, InOrder) else None
        if known is not None and function is None:
            return known
        own = (batch._replace(x=function(batch.x)) if function else batch for batch in loader)
        if known is None or name is None or not self.folders:
            rows = self._temporary(self._with_progress(self.ranks.gathered(own), known))
            return shuffled(rows) if known is None else rows
        file = self.ranks.first(name) + ".npy"
        if (path := self.ranks.first(lambda: self._find(file, len(known.id)))) is None:
            path = self.folders[0] / file
            self._write(path, len(known.id), self._with_progress(self.ranks.to_first(own), known))
        saved = np.load(path, mmap_mode="r")
        return known._replace(x=DiskRows(path.open("rb", buffering=0), saved.shape, saved.offset))

    def whole(self, loader: Iterable[Batch]) -> Batch:
        """Return all the ranks' rows in memory, in order and in their own precision."""
        if isinstance(loader, InOrder):
            return loader.rows
        return Batch.joined(self.ranks.gathered(iter(loader)))

    def _with_progress(self, batches: Iterator[Batch], known: Batch | None) -> Iterator[Batch]:
        with self.progress("Features", None if known is None else len(known.id)) as advance:
            for batch in batches:
                advance(len(batch.x))
                yield batch

    def _find(self, file: str, rows: int) -> Path | None:
        """Return the path of the first cache file of this name that has all the rows."""
        for path in (folder / file for folder in self.folders):
            try:
                if len(np.load(path, mmap_mode="r")) == rows:
                    return path
            except (OSError, ValueError, EOFError):
                continue
        return None

    def _write(self, path: Path, rows: int, batches: Iterator[Batch]) -> None:
        with ExitStack() as stack:
            file = self.ranks.only_first(
                lambda: stack.enter_context(stack.enter_context(atomic(path)).open("wb"))
            )
            for batch in batches:
                assert file
                if not file.tell():
                    shape = rows, batch.x.shape[1]
                    header = {"descr": DTYPE.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(_bytes(batch.x))
            self.ranks.first(stack.close)

    def _temporary(self, batches: Iterator[Batch]) -> Batch:
        folder = str(self.folders[0].parent) if self.folders else None
        file = tempfile.SpooledTemporaryFile(IN_MEMORY * DTYPE.itemsize, dir=folder)  # noqa: SIM115
        others, width = Columns(), 0
        for batch in batches:
            file.write(_bytes(batch.x))
            others.append(batch._replace(x=None)._asdict())
            width = batch.x.shape[1]
        x = DiskRows(file, (others.rows, width), 0)
        return Batch(x[:] if others.rows * width <= IN_MEMORY else x, **others.whole())


class Columns:
    """Concatenates named tensors, batch by batch, into one growing buffer for each name.

    A list of small tensors would fragment the heap, and memory would grow with the rows.
    """

    def __init__(self) -> None:
        self.rows, self._buffers = 0, dict[str, Tensor]()

    def append(self, columns: Mapping[str, Tensor | None]) -> None:
        end = self.rows
        for name, values in columns.items():
            if values is not None:
                end = self.rows + len(values)
                buffer = self._buffers.setdefault(name, values.new_empty(0, device="cpu"))
                if len(buffer) < end:
                    buffer.resize_(max(end, 2 * len(buffer)), *values.shape[1:])
                buffer[self.rows : end] = values
        self.rows = end

    def whole(self) -> dict[str, Tensor]:
        return {name: buffer[: self.rows].clone() for name, buffer in self._buffers.items()}


class DiskRows:
    """A matrix in a file, from `offset` on. Index it as you would a tensor's first axis."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], offset: int) -> None:
        self.file, self.shape, self.offset = file, shape, offset
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        # A memory map would count every page that it ever touched towards the job's memory limit.
        numbers = torch.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        values = np.empty((numbers.numel(), self.shape[1]), DTYPE)
        for number, row in zip(numbers.flatten().tolist(), values, strict=True):
            self.file.seek(self.offset + number * row.nbytes)
            self.file.readinto(row.data)  # type: ignore[attr-defined]
        return torch.from_numpy(values).view(*numbers.shape, self.shape[1])


class Mapped:
    """Rows that pass through a function as they are read, from one source or several."""

    def __init__(self, function: Callable[..., Any], *sources: Any) -> None:
        self.function, self.sources = function, sources

    def __len__(self) -> int:
        return len(self.sources[0])

    def __getitem__(self, rows: Tensor | slice) -> Any:
        return self.function(*(source[rows] for source in self.sources))


def beside(*sources: Any) -> Any:
    """Join matrices of the same rows side by side. If one is on disk, they are joined lazily."""
    lazily = Mapped(lambda *parts: torch.cat(parts, -1), *sources)
    return lazily[:] if all(isinstance(source, Tensor) for source in sources) else lazily


def shuffled(rows: Batch) -> Batch:
    order = torch.randperm(len(rows.y), generator=torch.Generator().manual_seed(0))
    if isinstance(x := rows.x, Tensor):
        return rows.take(order)
    return rows._replace(x=None).take(order)._replace(x=Mapped(x.__getitem__, order))


def _bytes(values: Tensor) -> bytes:
    return values.cpu().numpy().astype(DTYPE).tobytes()
