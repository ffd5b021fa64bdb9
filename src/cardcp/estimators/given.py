"""The X and y of a fitted estimator's methods, in memory or in a loader, as batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import StackDataset

from cardcp.batch import Batch, parts_of, x_keys
from cardcp.data.images.collections import Images
from cardcp.data.items import as_columns, batches_of, is_torch_data
from cardcp.data.rows import Hashed, Rows
from cardcp.data.trained_on import TrainedOn
from cardcp.errors import CardcpError
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.inputs import as_images, as_numbers, check_lengths, per_row
from cardcp.prediction import RowContext
from cardcp.runs.predictor import Predictor


@dataclass(frozen=True)
class Inputs:
    """Either rows in memory, or a `stream` of batches. Both are as the predictor takes them.

    Attributes:
        given: The X that the rows were read from, which may hold segments and weights too.
    """

    x: Any = None
    y: Any = None
    given: Any = None
    stream: Callable[[], Iterator[Batch]] | None = None

    @property
    def rows(self) -> Rows:
        return Rows(self.x, self.y)

    def batches(self, predictor: Predictor) -> Iterable[Batch]:
        return self.stream() if self.stream else predictor.loader(self.x, self.y)

    def whole(self) -> "Inputs":
        """Read any stream into memory."""
        if self.stream is None:
            return self
        x, y, *_ = Batch.joined(self.stream())
        return Inputs(x, y, x)

    def for_calibration(
        self, seen: TrainedOn, groups: Any, context: RowContext
    ) -> tuple["Inputs", RowContext]:
        """Refuse rows that the model trained on, and drop the rows of groups that it trained on."""
        if (stream := self.stream) is not None:
            return replace(self, stream=lambda: _unseen(stream(), seen)), context
        n, x = len(self.y), self.given if _is_not_table(self.given) else self.x
        own = isinstance(x, Images) or getattr(x, "ndim", 0) == 2
        groups = None if groups is None else per_row("groups", groups, n)
        rows = self.rows if own else Rows(Hashed(x_keys(_as_tensors(x), n)), self.y)
        if len(kept := seen.for_calibration(rows, groups)) == n:
            return self, context
        x, y, *_ = Batch(self.x, self.y).take(kept)
        parts = {key: each[kept] for key, each in vars(context).items() if each is not None}
        return Inputs(x, y), RowContext(**parts)


def takes_as_dataset(x: Any, y: Any) -> bool:
    """Whether `fit` reads X by batches, and not as a table."""
    return y is None if is_torch_data(x) else _is_not_table(x)


def as_dataset(x: Any, y: Any) -> Any:
    if is_torch_data(x):
        return x
    x = _as_tensors(x)
    targets: Any = torch.from_numpy(as_numbers(y))
    for part in parts_of(x):
        check_lengths(len(part), len(targets))
    return StackDataset(StackDataset(**x) if isinstance(x, Mapping) else x, targets)


def read_inputs(x: Any, y: Any, use: str, fitted: Fitted, estimator: Any) -> Inputs:
    """Read X, and y unless `use` is `predict`. A loader's batches are read as they are needed."""
    known = fitted.predictor.model.preprocessing

    def read_x(given: Any, from_loader: bool) -> Any:
        if not known.features:
            are_files = known.image and not _is_not_table(given)
            return as_images(given) if are_files else _as_tensors(given)
        if from_loader or (_is_not_table(given) and not known.source):  # flatten, as fit did
            given = as_columns(_as_tensors(given)).numpy()
        rows = fitted.plain_rows(given)
        rows = fitted.schema.x(given, known, estimator) if rows is None else rows
        return known.beside(rows, given)

    def stream() -> Iterator[Batch]:
        for batch in batches_of(x, use, fitted.predictor.device):
            truth = None if batch.y is None else fitted.schema.y(_flat(batch.y), known)
            keys = None if truth is None else x_keys(batch.x, len(truth))
            yield Batch(read_x(batch.x, from_loader=True), truth, keys)

    if is_torch_data(x):
        if y is not None:
            raise CardcpError("A dataset brings its own targets. Leave out y.")
        return Inputs(stream=stream)
    rows = read_x(x, from_loader=False)
    if use == "predict":
        return Inputs(rows, None, x)
    truth = fitted.schema.y(y, known)
    if isinstance(rows, Tensor | Images):
        check_lengths(len(rows), len(truth))
    return Inputs(rows, truth, x)


def _is_not_table(x: Any) -> bool:
    """Whether x is a dict of arrays, or an array of more than two axes."""
    if isinstance(x, Mapping):
        arrays = [isinstance(part, Tensor | np.ndarray) and part.ndim > 0 for part in x.values()]
        return bool(arrays) and all(arrays)
    return isinstance(x, Tensor | np.ndarray) and x.ndim > 2


def _as_tensors(x: Any) -> Any:
    return apply_to_collection(x, np.ndarray, torch.as_tensor)


def _flat(y: Tensor) -> Tensor:
    return y.reshape(len(y), -1).squeeze(1)


def _unseen(batches: Iterator[Batch], seen: TrainedOn) -> Iterator[Batch]:
    """Pass the batches on, and at their end refuse them if the model trained on them.

    Each row's id is the hash of its x as it was given.
    """
    keys, ys = [], []
    for batch in batches:
        keys.append(batch.id)
        ys.append(batch.y)
        yield batch
    seen.for_calibration(Rows(Hashed(torch.cat(keys)), torch.cat(ys)))
