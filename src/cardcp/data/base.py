"""The base of every data set: it splits a table three ways, and serves both training stages."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor

from cardcp.data.batches import Batches, Folds
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.table import Table
from cardcp.errors import CardcpError, UnsuitableError, check_choice, check_count, check_number
from cardcp.progress import Progress, silent

FEWEST_TRAINING_ROWS = 10
MOST_CLASSES_GUESSED = 20  # with data.task=auto, more distinct whole numbers are a quantity
MOST_CLASSES = 1000


class Rows(NamedTuple):
    """Raw inputs, shape (n, p), with their targets, shape (n, d), or class numbers, shape (n,)."""

    x: Tensor
    y: Tensor


@dataclass(kw_only=True, eq=False, repr=False)
class DataModule(LightningDataModule, ABC):
    """A subclass says how to `read` its table. The fields are the keys under `data`.

    Attributes:
        target: The column to predict, or a list of them.
        task: `regression`, `classification`, or `auto` to tell from the target's values.
        split: Which split into training and test rows. It does not depend on the seed.
        splits: How many splits there are, if the data set has standard ones.
        test: The share of rows held out for testing.
        calibration: The share of the other rows held out for calibration.
        categorical: Columns whose numbers are only labels.
        ignore: Columns that are never inputs.
        root: The folder of downloaded data sets.
        path: A file or folder to read in place of the usual source.
    """

    target: str | Sequence[str]
    task: str = "auto"
    split: int = 0
    splits: int | None = None
    test: float = 0.1
    calibration: float = 0.2
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    root: str | None = None
    path: str | None = None
    trains: ClassVar[bool] = True  # False if x already holds a model's outputs

    def __post_init__(self) -> None:
        super().__init__()
        self.progress: Progress = silent  # shows downloads
        check_choice("data.task", self.task, ["auto", "regression", "classification"])
        check_number("data.test", self.test, zero=True, below=1)
        if self.trains or self.calibration != 1:
            check_number("data.calibration", self.calibration, zero=True, below=1)
        check_count("data.split", self.split, least=0)
        if self.splits is not None and self.split >= check_count("data.splits", self.splits):
            raise UnsuitableError(
                f"data.split is {self.split}, which is out of range for this data set. "
                + (f"Set it from 0 to {self.splits - 1}." if self.splits > 1 else "Set it to 0.")
            )
        if self.path is not None and not Path(self.path).exists():
            raise CardcpError(
                f"data.path is {self.path}, which does not exist. Correct it, or leave it out."
            )

    @abstractmethod
    def read(self) -> Table:
        """Return every row of the data set."""

    def order(self, n: int) -> NDArray[np.int64]:
        """Return the row numbers in this split's order. The test rows come last."""
        return np.random.default_rng(self.split).permutation(n)

    def setup(self, stage: str = "fit") -> None:
        """Read and split the rows, and fit the preprocessing to the training rows."""
        table = self.read()
        names = self.target if isinstance(self.target, list | tuple) else [self.target]
        targets = [check_choice("data.target", name, table.columns) for name in names]
        features = [name for name in table.columns if name not in [*targets, *self.ignore]]
        if not features or not targets or len(set(targets)) < len(targets):
            raise CardcpError(
                f"data.target is {self.target}. Name one or more different columns, "
                "and leave at least one as input."
            )
        x, y = (
            torch.from_numpy(table.values[:, [table.columns.index(name) for name in part]])
            for part in (features, targets)
        )
        self.fingerprint = fingerprint(x, y)

        classes = None
        if self._holds_classes(y):
            values, y = y[:, 0].unique(return_inverse=True)
            classes = [int(value) if value.is_integer() else value for value in values.tolist()]
        self.train_rows, self.calibration_rows, self.test_rows = (
            Rows(x[part], y[part]) for part in self.parts(len(x))
        )
        self.preprocessing = Preprocessing.fit(
            *self.train_rows, features, targets, self.categorical, classes
        )
        self.task = self.preprocessing.task
        self.encoded = Rows(
            self.preprocessing.encode_x(self.train_rows.x),
            self.preprocessing.encode_y(self.train_rows.y),
        )

    def batches(self, folds: Folds, batch_size: int, seed: int) -> Batches:
        """Return the loader of encoded training rows for one stage."""
        return Batches(*self.encoded, folds, batch_size, seed)

    def _holds_classes(self, y: Tensor) -> bool:
        levels = len(y.unique())
        if self.task == "auto":
            whole = bool((y == y.round()).all())
            return y.shape[1] == 1 and whole and 2 <= levels <= MOST_CLASSES_GUESSED
        if self.task == "classification" and (y.shape[1] > 1 or not 2 <= levels <= MOST_CLASSES):
            raise CardcpError(
                f"Classification needs one target with 2 to {MOST_CLASSES} classes, but "
                f"{self.target} has {levels} different values. Set data.task=regression."
            )
        return self.task == "classification"

    def parts(self, n: int) -> list[NDArray[Any]]:
        """Return the numbers of the training, calibration and test rows."""
        order, kept = self.order(n), round(n * (1 - self.test))
        train = kept - round(kept * self.calibration)
        if self.trains and train < FEWEST_TRAINING_ROWS:
            raise CardcpError(
                f"Only {train} of the {n} rows are left for training, and {FEWEST_TRAINING_ROWS} "
                "are needed. Lower data.test or data.calibration."
            )
        # Calibration rows must be exchangeable with training rows, whatever the file's order.
        order[:kept] = np.random.default_rng(self.split).permutation(order[:kept])
        return [order[:train], order[train:kept], order[kept:]]


def fingerprint(x: Tensor, y: Tensor) -> str:
    """Hash the values in single precision, which a re-saved file or another machine keeps."""
    digest = hashlib.sha256(repr((*x.shape, y.shape[1])).encode())
    for values in (x, y):
        digest.update((values.float() + 0.0).contiguous().numpy().data)
    return digest.hexdigest()[:16]
