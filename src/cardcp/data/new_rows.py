"""Rows that a trained model has yet to see, read as its training data was: `input=`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cardcp import tables
from cardcp.data import logits
from cardcp.data.base import Data
from cardcp.data.images import scan
from cardcp.data.images.folder import check_unseen, labelled_images, list_classes
from cardcp.data.images.imagenet import from_imagenet
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows, fingerprint
from cardcp.data.splits import Shares
from cardcp.data.tabular import labelled
from cardcp.data.targets import as_y
from cardcp.errors import CardcpError, check_choice
from cardcp.progress import Progress

PIECE = 8192  # images or rows of logits at once

Piece = tuple[Any, pd.DataFrame]
"""Raw inputs, and the columns that go with them into the output."""


@dataclass(kw_only=True, eq=False, repr=False)
class NewRows(Data):
    """Labelled rows, for a `preprocessing` that is set from outside.

    All are test rows if `test` is None. Otherwise the rest calibrate.
    """

    dialect: Mapping[str, Any]

    def setup(self, stage: str = "fit") -> None:
        path, preprocessing = Path(str(self.path)), self.preprocessing
        if preprocessing.image and preprocessing.multilabel:
            raise CardcpError(
                "A folder gives an image one class, and this model has several labels. In Python, "
                "load the run and pass images and their 0/1 matrix to calibrate."
            )
        if preprocessing.image:
            classes = preprocessing.classes or ()
            rows = labelled_images(path, [list_classes(_folder(path))], classes, self.progress)
            if preprocessing.source.get("pretrained_head", from_imagenet(classes)):
                check_unseen(rows.x)
        elif preprocessing.features:
            rows = self._table(path)
        else:
            arrays = logits.read_arrays(path, labelled=True)
            x = logits.as_rows(arrays, preprocessing.source)
            rows = Rows(x, logits.layout_of(preprocessing.source).encode(arrays["labels"], len(x)))
        self.fingerprint, self.task, self.learns = fingerprint(rows), preprocessing.task, False
        order = np.random.default_rng(0).permutation(len(rows.y))
        self.divide(
            rows, Shares(1 if self.test is None else self.test, 1, 0, False).at_random(order)
        )

    def _table(self, path: Path) -> Rows:
        preprocessing, classes = self.preprocessing, self.preprocessing.classes
        targets = [column.name for column in preprocessing.targets]
        words = preprocessing.multilabel or (classes and isinstance(classes[0], str | bool))
        kinds = preprocessing.kinds | dict.fromkeys(targets, "category" if words else "number")
        pieces = [frame for frame, _ in _stream(path, preprocessing, self.dialect, kinds, [])]
        frame = labelled(pd.concat(pieces, ignore_index=True), targets, classes)
        return Rows(
            preprocessing.parse(frame), as_y(frame[targets], classes, preprocessing.multilabel)
        )


def unlabelled(
    path: Path,
    preprocessing: Preprocessing,
    dialect: Mapping[str, Any],
    keep: Sequence[str],
    progress: Progress,
) -> Iterator[Piece]:
    """Yield every row of a table, a folder of images or an `.npz`, in order."""
    if preprocessing.features:
        for frame, kept in _stream(path, preprocessing, dialect, preprocessing.kinds, keep):
            yield preprocessing.parse(frame), kept
        return
    for name in keep:
        check_choice("keep", name, ["path"] if preprocessing.image else ["null"])
    x: Any
    if preprocessing.image:
        x = scan.images_at(path, progress)
        beside = pd.DataFrame({"path": x.names.tolist()})
    else:
        x = logits.as_rows(logits.read_arrays(path, labelled=False), preprocessing.source)
        beside = pd.DataFrame(index=range(len(x)))
    for start in range(0, max(1, len(x)), PIECE):
        yield x[start : start + PIECE], beside[start : start + PIECE].reset_index(drop=True)


def _folder(path: Path) -> Path:
    if not path.is_dir():
        raise CardcpError(
            f"This model reads images. Set input= to a folder of classes, not {path}."
        )
    return path


def _stream(
    path: Path, preprocessing: Preprocessing, dialect: Mapping[str, Any], kinds: Any, keep: Any
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    trained = tables.Dialect(**preprocessing.source)
    return tables.stream_table(path, tables.Dialect(**dialect), kinds, keep, trained)
