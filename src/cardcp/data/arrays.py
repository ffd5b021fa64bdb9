"""Arrays and frames from Python, as checked matrices and labels.

scikit-learn's `check_array` does not do this job: it takes a tensor off its device, reads masked
cells as numbers, and cannot allow -∞ alone. Calibrating arrays also need not import scikit-learn.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.data.names import as_row, is_default, labels_of, match, plain, text_of
from cardcp.errors import CardcpError
from cardcp.tables.spelling import find_each


def named(values: Any) -> Any:
    """Return anything with column labels as a pandas frame. A tensor is returned as it is."""
    return values if isinstance(values, Tensor) else plain(values)


def by_name(
    name: str, values: Any, columns: Sequence[str] | None, aliases: Sequence[str] | None = None
) -> Any:
    """Return a frame's `columns` in that order, and an array as it is.

    Args:
        name: The argument's name, for messages.
        values: What was passed. A Series is one row if its index holds the columns' names.
        columns: The column labels at calibration, or None if calibration was given an array.
        aliases: Other names for the same columns, in the same order.
    """
    values = named(values)
    known = [each for each in (columns, aliases) if each and not is_default(each)]
    if isinstance(values, pd.Series) and any(_is_row(values, each) for each in known):
        values = as_row(values)
    given = labels_of(values)
    if given and not is_default(given) and set(given) == set(aliases or ()) != set(columns or ()):
        columns = aliases
    places = match(name, given, columns)
    return values if places is None else values.iloc[:, places]


def as_matrix(
    name: str,
    values: Any,
    rows: int | None = None,
    width: int | None = None,
    *,
    masks: bool = False,
) -> Tensor:
    """Return finite numbers of shape (n, width). Shape (n,) is one column.

    A tensor stays on its device. With `masks`, -∞ is allowed too, as the logit of a masked class.
    """
    if isinstance(values, Tensor):
        matrix = values.detach()
    else:
        try:
            array = np.asarray(plain(values))
            if array.dtype.kind not in "biufO":
                raise TypeError(f"it holds values of type {array.dtype}")
            dtype = np.float32 if array.dtype in (np.float16, np.float32) else np.float64
            array = np.require(array, dtype, ["C", "W"])
            matrix = torch.from_numpy(array.copy() if min(array.strides or [0]) < 0 else array)
        except (TypeError, ValueError) as error:
            raise CardcpError(f"{name} must be an array of numbers, but {error}.") from error
    if matrix.dtype not in (torch.float32, torch.float64):
        matrix = matrix.float() if matrix.is_floating_point() else matrix.double()
    shape, matrix = tuple(matrix.shape), matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or not matrix.shape[1] or width not in (None, matrix.shape[1]):
        wanted = "(rows, columns)" if width is None else f"(rows, {width})"
        raise CardcpError(
            f"{name} has shape {shape}. Give it the shape {wanted}, even for one row."
        )
    _check_length(name, len(matrix), rows)
    if matrix.sum().isfinite():
        return matrix
    if (bad := ~(matrix < math.inf if masks else matrix.isfinite()).all(1)).any():
        raise CardcpError(
            f"{name} has NaN, masked or infinite values, first in row {int(bad.nonzero()[0])} "
            "(counting from 0). Remove those rows, or mend the model that gave them."
        )
    return matrix


def as_features(
    features: Any, rows: int, width: int, columns: Sequence[str] | None = None
) -> Tensor | None:
    """Return new rows' features. `width` is how many calibration had, and 0 forbids any."""
    if (features is None) == bool(width):
        was, remedy = ("had", "Pass features= here too") if width else ("had no", "Leave them out")
        raise CardcpError(f"Calibration {was} features. {remedy}, or calibrate again.")
    if not width:
        return None
    return as_matrix("features", by_name("features", features, columns), rows, width)


def _is_row(series: "pd.Series[Any]", names: Sequence[str]) -> bool:
    """Whether a Series is one row: its index holds these names, and is not of integers."""
    labels = [] if series.index.dtype.kind in "iu" else [*map(text_of, series.index)]
    return all(find_each(names, labels))


def as_labels(labels: Any, rows: int | None = None) -> NDArray[Any]:
    """Return text or numbers of shape (n,), none of them missing."""
    array = np.asarray(plain(labels))
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim != 1:
        raise CardcpError(f"labels has shape {array.shape}. Give one label for each row.")
    _check_length("labels", len(array), rows)
    if array.dtype.kind == "O":
        if len({isinstance(label, str) for label in array}) > 1:
            raise CardcpError("labels mixes text with missing values or numbers. Use one kind.")
        array = np.array(array.tolist())
    kind = array.dtype.kind
    if kind not in "biufSU" or (kind == "f" and not np.isfinite(array).all()):
        raise CardcpError(
            "labels has missing values, or is neither text nor numbers. Mend those rows."
        )
    return np.char.decode(array, "utf-8") if kind == "S" else array


def _check_length(name: str, length: int, rows: int | None) -> None:
    if rows not in (None, length):
        raise CardcpError(
            f"{name} has {length:,} rows, but the model's outputs have {rows:,}. Give one for each."
        )
