"""What a run asks of any data: rows in three parts, and what a model must know to read them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from cardcp.data.images.view import View
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError, UnsuitableError, check_count, check_number
from cardcp.folds import Folds, resampled
from cardcp.progress import Progress, silent
from cardcp.words import check_word


@dataclass(kw_only=True, eq=False, repr=False)
class Data(LightningDataModule, ABC):
    """The fields are the keys under `data`.

    Attributes:
        task: `regression`, `classification`, `multilabel`, or `auto` to tell from the target.
        split: Which split into training and test rows. It does not depend on the seed.
        splits: How many splits there are, if the data set has standard ones.
        test: The share of rows held out for testing.
        calibration: The share of the other rows held out for calibration.
        scaling: `robust`, or `plain` for the papers' standardisation. It applies to tables.
        root: The folder of downloaded data sets.
        path: A file or folder to read in place of the usual source.
    """

    task: str = "auto"
    split: int = 0
    splits: int | None = None
    test: Any = 0.1
    calibration: Any = 0.2
    scaling: str = "robust"
    root: str | None = None
    path: str | None = None
    significance: ClassVar[float] = 0.05  # of the paper's t-test

    def __post_init__(self) -> None:
        super().__init__()
        self.progress: Progress = silent
        self.learns = True  # False if the model needs no training rows
        self.understood: list[tuple[str, str]] = []  # how a user's file was read, for them to check
        self.groups: Tensor  # of the training rows, numbered from 0; by default each is its own
        self.weights: Tensor | None = None  # of the training rows, if they differ; all above 0
        self.train_rows: Rows
        self.calibration_rows: Rows
        self.test_rows: Rows
        self.validation_rows: Rows | None = None  # those of `data.validation`
        self.preprocessing: Preprocessing
        self.fingerprint: str
        self._check_keys()

    @abstractmethod
    def setup(self, stage: str = "fit") -> None:
        """Set the three parts' rows, `preprocessing`, `fingerprint` and `task`."""

    def divide(self, rows: Rows, parts: list[Any]) -> None:
        """Take the numbers of the training, calibration and test rows."""
        self.train_rows, self.calibration_rows, self.test_rows = map(rows.take, parts)
        self.groups = torch.arange(len(parts[0]))

    def set_aside(self, share: float) -> None:
        """Move a share of the training rows to `validation_rows`. Groups stay whole."""
        check_number("data.validation", share, below=1)
        aside = Folds.single(self.groups, share, self.split).held_out[0]
        self.validation_rows = self.train_rows.take(resampled(aside.nonzero()[:, 0], self.weights))
        self.train_rows = self.train_rows.take((~aside).nonzero()[:, 0])
        self.groups = self.groups[~aside].unique(return_inverse=True)[1]
        self.weights = None if self.weights is None else self.weights[~aside]

    def dataset(self, rows: Rows) -> Dataset[Any]:
        """Return rows as the pairs (x, y) that a network learns from."""
        known = self.preprocessing
        if known.image:
            return _Pixels(
                rows, View(known.image[0], known.image[1], ranges=known.source.get("ranges"))
            )
        return TensorDataset(known.encode_x(rows.x), known.encode_y(rows.y))

    def train_dataloader(self, batch_size: int = 128) -> DataLoader[Any]:
        """For a Trainer of your own: the training rows, but for those of `val_dataloader`."""
        return DataLoader(self._share(held_out=False), batch_size, shuffle=True)

    def val_dataloader(self, batch_size: int = 1024) -> DataLoader[Any]:
        """A tenth of the training rows. The calibration rows must choose nothing."""
        return DataLoader(self._share(held_out=True), batch_size)

    def test_dataloader(self, batch_size: int = 1024) -> DataLoader[Any]:
        return DataLoader(self.dataset(self.test_rows), batch_size)

    def _training_set(self) -> Dataset[Any]:
        return (
            TensorDataset(*self.encoded)
            if hasattr(self, "encoded")
            else self.dataset(self.train_rows)
        )

    def _share(self, held_out: bool) -> Dataset[Any]:
        rows = Folds.single(self.groups, 0.1, self.split).held_out[0] == held_out
        return Subset(self._training_set(), resampled(rows.nonzero()[:, 0], self.weights).tolist())

    def _check_keys(self) -> None:
        check_word("data.task", self.task)
        check_word("data.scaling", self.scaling)
        if self.test is not None:
            check_number("data.test", self.test, zero=True, below=1)
        if self.calibration not in (None, 1):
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


@dataclass
class _Pixels(Dataset[Any]):
    """Images as floats from 0 to 1, decoded when they are asked for."""

    rows: Rows
    view: View

    def __len__(self) -> int:
        return len(self.rows.y)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.rows.x[row : row + 1].pixels(self.view)[0] / 255, self.rows.y[row]
