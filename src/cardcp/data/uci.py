"""The UCI regression sets of the CARD paper, on its splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cardcp.data.base import DataModule
from cardcp.data.download import find_or_download
from cardcp.data.table import Table, read_numbers
from cardcp.errors import CardcpError


@dataclass(kw_only=True, eq=False, repr=False)
class UCI(DataModule):
    """A file of numbers that is downloaded once.

    Attributes:
        file: Its place under `data.root`.
        url: Where to download it from.
        sha256: The checksum of the download.
        columns: Its columns' names, or their number if they have none: they are then x0, x1, ….
        rows: How many rows it has. The splits are row numbers, so this must be exact.
        member: The file to read, if it is a zip archive.
        shuffle: False if its one standard split tests on the file's last rows.
    """

    file: str
    url: str
    sha256: str
    columns: Sequence[str] | int
    rows: int
    member: str | None = None
    shuffle: bool = True

    def read(self) -> Table:
        path = self._locate()
        names = self.columns
        table = read_numbers(
            path, [f"x{j}" for j in range(names)] if isinstance(names, int) else names, self.member
        )
        found = len(table.values)
        if found != self.rows:
            fault = "is cut off" if found < self.rows else "is too long"
            raise CardcpError(
                f"{path} {fault}: it has {found:,} rows, not {self.rows:,}. Replace it with a "
                f"whole copy, or set data.rows={found} if you mean to use other rows."
            )
        return table

    def order(self, n: int) -> NDArray[np.int64]:
        """The splits of Gal and Ghahramani (2016): permutations in turn from one generator."""
        order, generator = np.arange(n), np.random.RandomState(1)
        for _ in range(self.split + 1 if self.shuffle else 0):
            order = generator.permutation(n)
        return order

    def _locate(self) -> Path:
        if self.path is None:
            return find_or_download(self.root, self.file, self.url, self.sha256, self.progress)
        path, parts = Path(self.path), Path(self.file).parts
        if not path.is_dir():
            return path
        for name in [*(Path(*parts[i:]) for i in range(len(parts))), self.member]:
            if name and (path / name).is_file():
                return path / name
        raise CardcpError(f"{path} holds no {parts[-1]}. Point data.path at the file itself.")
