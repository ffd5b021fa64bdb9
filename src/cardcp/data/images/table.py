"""`data=table` with `data.image`: a column names each row's image, which is the only input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cardcp import tables
from cardcp.data.columns import names
from cardcp.data.images import scan
from cardcp.data.images.base import Collection, ImageData
from cardcp.data.images.collections import ImageFiles
from cardcp.data.images.folder import warn_of_copies
from cardcp.data.rows import HASH, Rows, fingerprint
from cardcp.data.user_table import UserTable
from cardcp.errors import CardcpError, warn
from cardcp.progress import Progress


@dataclass(kw_only=True, eq=False, repr=False)
class ImageTable(UserTable, ImageData):
    """Images that a table lists, split as any table is. Augmenting them could change a target."""

    augment: Sequence[str] = ()

    def setup(self, stage: str = "fit") -> None:
        _ = self.collection  # cached: choosing a backbone may have read the table already

    def collect(self) -> Collection:
        super().setup()
        known, rows = self.preprocessing, self._rows
        shape = [3, int(rows.x.sides.median())]
        source = {
            "ranges": self.train_rows.x.ranges(),
            "crop_mode": "whole" if known.target.continuous else "published",
            "pretrained_head": False,
            "column": str(self.image),
            "dialect": known.source,
        }
        self.preprocessing = replace(known, image=shape, source=source)
        self.fingerprint = fingerprint(rows, names=self.fingerprint[:HASH])
        warn_of_copies(self)
        outputs = names(known.classes or self.target)
        return Collection(rows, outputs, shape, np.arange(len(rows.y)), new_head=True)

    @property
    def kinds(self) -> dict[str, tables.Kind]:
        return super().kinds | {str(self.image): "identifier"}

    def describe(self, reading: tables.Reading) -> None:
        notes = {
            name: note if name in self._needed else "not used"
            for name, note in reading.notes.items()
        }
        super().describe(replace(reading, notes=notes | {str(self.image): "images"}))

    def _inputs(self, reading: tables.Reading, targets: list[str]) -> list[str]:
        self._check_targets(reading, targets, has_inputs=True)
        known = {*self._needed, *names(self.ignore), str(self.image)}
        if others := [name for name in reading.kinds if name not in known]:
            warn(
                f"With data.image the image is the only input, so these are not used: "
                f"{', '.join(others)}. Naming them in data.ignore ends this warning."
            )
        return []

    def _raw(self, frame: pd.DataFrame, y: Any) -> Rows:
        images = listed_images(Path(str(self.path)), frame[str(self.image)], self.progress)
        self._rows = Rows(images, y)
        return self._rows


def listed_images(table: Path, paths: pd.Series, progress: Progress) -> ImageFiles:
    """Return the images that a column names, by absolute paths or from the table's folder."""
    if not len(paths):
        raise CardcpError(f"{table} has no rows. Name a file that has some.")
    if lacking := int(paths.isna().sum()):
        raise CardcpError(
            f"{lacking:,} row(s) of {table} name no image in {paths.name}. Fill in or remove them."
        )
    folder = table.absolute().parent
    found = [str(folder / path) for path in paths]
    if absent := [path for path in found if not Path(path).is_file()]:
        raise CardcpError(
            f"{len(absent):,} of the {len(found):,} images in the column {paths.name} do not "
            f"exist, such as {absent[0]}. Give paths that are absolute, or start from {folder}."
        )
    return scan.checked(folder, found, progress)
