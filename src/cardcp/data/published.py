"""The published tables of both papers, which are downloaded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.data.download import Checksum, data_folders, destination, download
from cardcp.data.number_files import read_numbers
from cardcp.data.tabular import DataModule
from cardcp.errors import CardcpError

Part = tuple[Path, str | None]
"""A file to read, and the member to take if it is an archive."""


@dataclass(kw_only=True, eq=False, repr=False)
class Published(DataModule):
    """A file of numbers, or a zip archive of some.

    Attributes:
        file: The download's place under `data.root`.
        url: Where to download it from.
        sha256: The download's checksum, or a list of its members'. Null where none is known.
        members: The files in the archive, in order. They may also lie unpacked in its place,
            gzipped or not.
        columns: The columns' names, or their number if they have none: they are then x0, x1, ….
        rows: How many rows there are, if known. Splits are row numbers, so it must be exact.
        shuffle: False if the one standard split tests on the last rows.
    """

    file: str
    url: str
    sha256: str | Sequence[str] | None
    members: Sequence[str] = ()
    columns: Sequence[str] | int = 0
    rows: int | None = None
    shuffle: bool = True
    splits: int | None = 1000  # each is drawn after all those before it

    def read(self) -> pd.DataFrame:
        parts = self._locate()
        values = pd.concat([self.read_part(*part) for part in parts], ignore_index=True)
        if self.rows is not None and len(values) != self.rows:
            where = parts[0][0] if len(parts) == 1 else f"A file in {parts[0][0].parent}"
            fault = "is cut off" if len(values) < self.rows else "is too long"
            raise CardcpError(
                f"{where} {fault}: there are {len(values):,} rows, not {self.rows:,}. Replace it "
                f"with a whole copy, or set data.rows={len(values)} if you mean to use other rows."
            )
        return values

    def read_part(self, path: Path, member: str | None) -> pd.DataFrame:
        names = self.columns
        names = [f"x{j}" for j in range(names)] if isinstance(names, int) else names
        return read_numbers(path, names, member)

    def order(self, n: int) -> NDArray[np.int64]:
        """The splits of Gal and Ghahramani (2016): permutations in turn from one generator."""
        order, generator = np.arange(n), np.random.RandomState(1)
        for _ in range(self.split + 1 if self.shuffle else 0):
            order = generator.permutation(n)
        return order

    def _locate(self) -> list[Part]:
        place = Path(self.file).parent
        if self.path is None:
            folders = [folder / place for folder in data_folders(self.root)]
        elif Path(self.path).is_dir():
            folders = [Path(self.path, *place.parts[i:]) for i in range(len(place.parts) + 1)]
        else:
            return self._parts_of(Path(self.path))
        for folder in folders:
            if parts := self._parts_in(folder):
                return parts
        if self.path is not None:
            wanted = ", ".join(self.members) or Path(self.file).name
            raise CardcpError(f"{self.path} does not hold {wanted}. Point data.path at the file.")
        path = destination(self.root, self.file)
        download(self.url, path, self._checksum(), self.progress)
        return self._parts_of(path)

    def _parts_of(self, path: Path) -> list[Part]:
        is_archive = path.suffix.lower() == ".zip" and self.members
        return [(path, member) for member in self.members] if is_archive else [(path, None)]

    def _parts_in(self, folder: Path) -> list[Part]:
        parts: list[Part] = []
        for member in self.members:
            names = (member, Path(member).name, f"{Path(member).name}.gz")
            parts += [(folder / name, None) for name in names if (folder / name).is_file()][:1]
        if parts and len(parts) == len(self.members):
            return parts
        whole = folder / Path(self.file).name
        return self._parts_of(whole) if whole.is_file() else []

    def _checksum(self) -> Checksum:
        if isinstance(self.sha256, str):
            return self.sha256
        if self.sha256 is None:
            return dict.fromkeys(self.members)
        return dict(zip(self.members, self.sha256, strict=True))
