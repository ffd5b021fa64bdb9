"""The base of our datamodules: rows in three parts, and the loaders by which models read them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset

from cardcp.batch import Batch
from cardcp.data.cache import Cache, Mapped
from cardcp.data.images.augment import read_pixels
from cardcp.data.images.view import View
from cardcp.data.loaders import (
    ALONE,
    Epochs,
    InOrder,
    Kept,
    Loading,
    RowEpochs,
    held_out,
    row_dataloaders,
)
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows
from cardcp.data.trends import hide_trends
from cardcp.errors import CardcpError, UnsuitableError, check_count, check_number
from cardcp.folds import Folds, resampled
from cardcp.progress import Progress, silent
from cardcp.ranks import Ranks
from cardcp.words import check_word

Part = Literal["train", "validation", "calibration", "test"]
VALIDATED_IMAGES = 2048  # the most images that validate, since their pixels stay in memory
PIXELS = 64 * 128**2  # through a network at once, on a CPU. A GPU takes eight times as many


@dataclass(kw_only=True, eq=False, repr=False)
class Data(LightningDataModule, ABC):
    """The fields are the keys under `data`. A model reads the rows through three methods:

    `fold_dataloaders` trains it, `ordered_dataloader` gives a frozen f_φ each row once, and
    `predict_dataloader` calibrates and tests it. Lightning's own three loaders give plain pairs
    (x, y), for a user's Trainer.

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
        self.job_ranks: Ranks = ALONE
        self.job_device, self.batch_loading = torch.device("cpu"), Loading()
        self.cache_folders: tuple[Path, ...] = ()  # folders for a frozen backbone's features
        self.image_view: View | None = None  # how to resize and crop images. f_φ sets it
        self.brings_groups = False  # whether a user's batches have groups
        self.is_endless = False  # whether the training rows are a stream that never ends
        self.learns = True  # False if the model needs no training rows
        self.understood: list[tuple[str, str]] = []  # (subject, how it was read), for the user
        self.groups: Tensor  # each training row's group, from 0. Folds keep a group whole
        self.weights: Tensor | None = None  # of the training rows, if they differ; all above 0
        self.train_rows: Rows
        self.calibration_rows: Rows
        self.test_rows: Rows
        self.validation_rows: Rows | None = None  # those of `data.validation`
        self.preprocessing: Preprocessing
        self.stored_preprocessing: Preprocessing | None = None  # a trained model's, to reuse
        self.fingerprint: str
        self._cached_inputs: tuple[Any, Any, Tensor] | None = None
        self._check_keys()

    @abstractmethod
    def setup(self, stage: str = "fit") -> None:
        """Set the three parts' rows, `preprocessing`, `fingerprint` and `task`."""

    def divide(self, rows: Rows, parts: list[Any]) -> None:
        """Split the rows. `parts` holds the indices of the training, calibration and test rows."""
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

    @property
    def training_size(self) -> int:
        """The number of training rows."""
        return len(self.train_rows.y)

    @property
    def rows_in_memory(self) -> bool:
        return isinstance(self.train_rows.x, Tensor)

    @property
    def training_numbers(self) -> float:
        """The cells of the training table, to choose a thread count. Infinite for other x."""
        known = self.preprocessing
        if known.image or known.tensors:
            return math.inf
        return self.training_size * len(known.features)

    @property
    def fixed_batch_size(self) -> int | None:
        """The training batch size, if a user's loader fixes it. None lets the model choose."""
        return None

    @property
    def feature_cache(self) -> Cache:
        return Cache(self.cache_folders, self.job_ranks, self.progress)

    def part_rows(self, part: Part) -> Rows:
        return getattr(self, f"{part}_rows")

    def fold_dataloaders(
        self, folds: Folds, batch_size: int, seed: int
    ) -> tuple[Epochs, Iterable[Batch]]:
        """Return the training and validation loaders of networks that hold out these folds.

        x and y are as the networks read them. A batch that has ids may hold rows that some member
        must not learn from: `folds.held_out[:, batch.id]` tells which.
        """
        rows, ranks, loading = self._for_networks("train"), self.job_ranks, self.batch_loading
        rows = rows._replace(y=self.preprocessing.target.encode(rows.y))
        if not self.preprocessing.image:
            return row_dataloaders(rows, folds, batch_size, seed, ranks, loading)
        train = RowEpochs(rows, folds, batch_size, seed, ranks, loading, self._read_pixels)
        validation = held_out(rows, folds, VALIDATED_IMAGES)
        return train, Kept(InOrder(validation, 64, read=self._read_pixels))

    def ordered_dataloader(self, part: Part = "train") -> Iterable[Batch]:
        """Return this rank's share of one pass: x as networks read it, and y in its own units."""
        rows = self._for_networks(part)
        if not self.preprocessing.image:
            return InOrder(rows, max(1, len(rows.y)), self.job_ranks)
        most = PIXELS * (8 if self.job_device.type == "cuda" else 1) // self._view.size**2
        size = max(1, min(256, most))
        return InOrder(rows, size, self.job_ranks, self.batch_loading, self._read_pixels)

    def predict_dataloader(self, part: Part = "test", batch_size: int = 1024) -> Iterable[Batch]:
        """Return this rank's share of one pass, with x as a `Predictor` takes it."""
        x, y = self.part_rows(part)
        return InOrder(Batch(x, y, torch.arange(len(y))), batch_size, self.job_ranks)

    def train_dataloader(self, batch_size: int = 128) -> DataLoader[Any]:
        """The training rows, except the tenth that `val_dataloader` has."""
        return DataLoader(self._pairs("train", held_out=False), batch_size, shuffle=True)

    def val_dataloader(self, batch_size: int = 1024) -> DataLoader[Any]:
        """A tenth of the training rows. The calibration rows must not choose the epoch."""
        return DataLoader(self._pairs("train", held_out=True), batch_size)

    def test_dataloader(self, batch_size: int = 1024) -> DataLoader[Any]:
        return DataLoader(self._pairs("test"), batch_size)

    def _for_networks(self, part: Part) -> Batch:
        """Return a part's rows. A table's are encoded, and images are still to be decoded."""
        (x, y), known = self.part_rows(part), self.preprocessing
        ids = torch.arange(len(y))
        if part != "train":
            return Batch(x if known.image else known.encode_x(x), y, ids)
        x = x if known.image else self._training_inputs()
        return Batch(x, y, ids, self.weights, self.groups)

    def _training_inputs(self) -> Tensor:
        """Return the encoded training x, cached. No row's target encoding uses its own y."""
        rows, known, last = self.train_rows, self.preprocessing, self._cached_inputs
        if last is None or last[0] is not rows or last[1] is not known:
            x = known.encode_x(hide_trends(known, rows.x), rows.y, self.groups)
            last = self._cached_inputs = rows, known, x
        return last[2]

    @property
    def _view(self) -> View:
        shape, source = self.preprocessing.image, self.preprocessing.source
        assert shape
        return self.image_view or View(shape[0], shape[1], ranges=source.get("ranges"))

    @property
    def _read_pixels(self) -> Any:
        return partial(read_pixels, self._view, tuple(getattr(self, "augment", ())))

    def _pairs(self, part: Part, held_out: bool | None = None) -> Any:
        """Return a dataset of (x, y). `held_out` picks a tenth of the rows, or the others."""
        rows = self._all_rows(part)
        targets: Any = self.preprocessing.target.encode(rows.y)
        pairs = StackDataset(rows.x, targets)
        if held_out is None:
            return pairs
        chosen = Folds.single(self.groups, 0.1, self.split).held_out[0][rows.id] == held_out
        return Subset(pairs, resampled(chosen.nonzero()[:, 0], rows.weight).tolist())

    def _all_rows(self, part: Part) -> Batch:
        """Return a part's rows, with an x that can be indexed. Images are floats from 0 to 1."""
        rows = self._for_networks(part)
        if self.preprocessing.image:
            return rows._replace(x=Mapped(partial(_image, rows.x, self._view), rows.id))
        return rows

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
        self._check_path()

    def _check_path(self) -> None:
        if self.path is not None and not Path(self.path).exists():
            raise CardcpError(
                f"data.path is {self.path}, which does not exist. Correct it, or leave it out."
            )


def _image(images: Any, view: View, row: Tensor) -> Tensor:
    return images[row[None]].pixels(view)[0] / 255
