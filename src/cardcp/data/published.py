"""The published tables of both papers, which are downloaded once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.data.download import locate
from cardcp.data.number_files import read_numbers
from cardcp.data.tabular import DataModule
from cardcp.errors import CardcpError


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
        paths = self._locate()
        is_archive = paths[0].suffix.lower() == ".zip" and self.members
        parts = product(paths, self.members if is_archive else [None])
        values = pd.concat([self.read_part(*part) for part in parts], ignore_index=True)
        if self.rows is not None and len(values) != self.rows:
            where = paths[0] if len(paths) == 1 else f"A file in {paths[0].parent}"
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

    def _locate(self) -> list[Path]:
        sums = self.sha256 or ()
        checksum = sums if isinstance(sums, str) else dict(zip_longest(self.members, sums))
        return locate(self, self.file, self.members, self.url, checksum)
