"""Rows that a trained model has yet to see, read as its training data was: `input=`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cardcp import tables
from cardcp.data import logits
from cardcp.data.base import Data
from cardcp.data.class_outputs import ClassOutputs
from cardcp.data.images import scan
from cardcp.data.images.decoding import ENDINGS, UNREADABLE
from cardcp.data.images.folder import check_unseen, labelled_images, list_classes
from cardcp.data.images.table import listed_images
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows, fingerprint
from cardcp.data.splits import Shares
from cardcp.data.tabular import labelled
from cardcp.errors import CardcpError, check_choice
from cardcp.progress import Progress

CHUNK = 8192  # images or rows of logits at once
FROM_PYTHON = (
    "This model's backbone reads tensors of its own form, which no file holds. Open the run in "
    "Python with cardcp.load, and pass it a Dataset, a DataLoader or tensors."
)

Chunk = tuple[Any, pd.DataFrame, pd.DataFrame]
"""Raw inputs, the columns that go with them into the output, and all the columns that were read."""


@dataclass(kw_only=True, eq=False, repr=False)
class NewRows(Data):
    """A file of labelled rows. The caller sets `preprocessing` to a trained model's before `setup`.

    If `test` is None all rows test. Otherwise that share tests, and the rest calibrate. `parts` has
    each part's row indices, in the file's order if `test` is None or `ordered` is set.
    """

    dialect: Mapping[str, Any]
    ordered: bool = False

    def setup(self, stage: str = "fit") -> None:
        path, preprocessing = Path(str(self.path)), self.preprocessing
        if preprocessing.tensors:
            raise CardcpError(FROM_PYTHON)
        column = preprocessing.source.get("column")  # of images, if a table listed them
        if column and not _is_table(path):
            raise CardcpError(
                f"This model's labelled rows are a table with the column {column} and the "
                f"target(s). Set input= to one, not {path}."
            )
        if preprocessing.image and not preprocessing.classes and not column:
            raise CardcpError(
                "A folder gives an image one class, and this model has several labels. In Python, "
                "load the run and pass images and their 0/1 matrix to calibrate."
            )
        if preprocessing.image and not column:
            if not path.is_dir():
                raise CardcpError(
                    f"This model reads images. Set input= to a folder of classes, not {path}."
                )
            classes = preprocessing.classes or ()
            rows = labelled_images(path, [list_classes(path)], classes, self.progress)
            if preprocessing.source["pretrained_head"]:
                check_unseen(rows.x)
        elif preprocessing.features or column:
            frame = self.table({column: "identifier"} if column else {})
            targets = [each.name for each in preprocessing.targets]
            y = preprocessing.target.read(frame[targets])
            images = listed_images(path, frame[column], self.progress) if column else None
            rows = Rows(images or preprocessing.parse(frame), y)
        else:
            arrays = logits.read_arrays(path, labelled=True)
            x = logits.as_rows(arrays, preprocessing.source)
            y = ClassOutputs.restored(preprocessing.source).encode(arrays["labels"], len(x))
            rows = Rows(x, y)
        self.fingerprint, self.task, self.learns = fingerprint(rows), preprocessing.task, False
        n, shares = len(rows.y), Shares(1 if self.test is None else self.test, 1, 0, False)
        if self.ordered or self.test is None:
            self.parts = shares.by_time(np.arange(float(n)))
        else:
            self.parts = shares.at_random(np.random.default_rng(0).permutation(n))
        self.divide(rows, self.parts)

    @staticmethod
    def unlabelled(*arguments: Any) -> Iterator[Chunk]:
        """Yield the rows that `predict` reads."""
        return unlabelled(*arguments)

    def table(self, more: Mapping[str, Any]) -> pd.DataFrame:
        """Return the labelled rows' inputs and targets, and the columns in `more`, by its kinds."""
        preprocessing, classes = self.preprocessing, self.preprocessing.classes
        targets = [column.name for column in preprocessing.targets]
        kinds = preprocessing.kinds | dict.fromkeys(targets, preprocessing.target.column_kind)
        chunks = _stream(Path(str(self.path)), preprocessing, self.dialect, {**more, **kinds}, [])
        whole = pd.concat([frame for frame, _ in chunks], ignore_index=True)
        return labelled(whole, targets, classes)

    def labels(self, column: str) -> "pd.Series[Any] | None":
        """Return a column that is no input, for the labelled rows, or None if the file lacks it."""
        try:
            with warnings.catch_warnings(action="ignore"):  # the first reading gave the warnings
                return self.table({column: "category"})[column]
        except CardcpError:  # only this column can be at fault: the others were read before
            return None


@dataclass(kw_only=True, eq=False, repr=False)
class HeldRows(Data):
    """Rows that have been read already, as the test part."""

    given: Rows
    known: Preprocessing

    def __post_init__(self) -> None:
        super().__post_init__()
        self.setup()

    def setup(self, stage: str = "fit") -> None:
        self.test_rows, self.preprocessing = self.given, self.known


def unlabelled(
    path: Path,
    preprocessing: Preprocessing,
    dialect: Mapping[str, Any],
    keep: Sequence[str],
    progress: Progress,
    more: Mapping[str, Any] | None = None,
) -> Iterator[Chunk]:
    """Yield every row of a table, a folder of images or an `.npz`, in order.

    `more` maps further columns of a table to their kinds. Those in `keep` go into the output.
    """
    if preprocessing.features:
        kinds = {**(more or {}), **preprocessing.kinds}
        for frame, kept in _stream(path, preprocessing, dialect, kinds, keep):
            yield preprocessing.parse(frame), kept, frame
        return
    column = preprocessing.source.get("column") if _is_table(path) else None
    for name in () if column else keep:
        check_choice("keep", name, ["path"] if preprocessing.image else ["null"])
    x: Any
    if column:
        shown = [*dict.fromkeys([column, *keep])]
        chunks = _stream(path, preprocessing, dialect, {column: "identifier"}, shown)
        read, beside = (pd.concat(each, ignore_index=True) for each in zip(*chunks, strict=True))
        x = listed_images(path, read[column], progress)
    elif preprocessing.image:
        x = scan.images_at(path, progress)
        beside = pd.DataFrame({"path": x.names.tolist()})
    else:
        x = logits.as_rows(logits.read_arrays(path, labelled=False), preprocessing.source)
        beside = pd.DataFrame(index=range(len(x)))
    for start in range(0, max(1, len(x)), CHUNK):
        kept = beside[start : start + CHUNK].reset_index(drop=True)
        yield x[start : start + CHUNK], kept, kept


def _is_table(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() not in ENDINGS | UNREADABLE


def _stream(
    path: Path, preprocessing: Preprocessing, dialect: Mapping[str, Any], kinds: Any, keep: Any
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    trained = tables.Dialect(**preprocessing.source.get("dialect", preprocessing.source))
    return tables.stream_table(path, tables.Dialect(**dialect), kinds, keep, trained)
