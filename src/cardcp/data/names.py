"""Frames, dicts and rows passed from Python, whose columns are matched by name to those of fit.

scikit-learn's `validate_data` does not do this job: it refuses columns in another order, and
ignores names that are not text.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse
from torch import Tensor

from cardcp.errors import CardcpError, warn
from cardcp.tables.spelling import find_each

MOST_CELLS = 10**8  # of a sparse matrix, zeros included


def plain(values: Any) -> Any:
    """Return dense values with NaN in masked cells, as a pandas frame if columns are named."""
    values = dense(values)
    if type(values).__name__ == "LazyFrame":
        raise CardcpError("A LazyFrame is a query, and holds no rows yet. Pass its .collect().")
    if isinstance(values, Tensor):
        return values.detach().cpu().numpy()
    if isinstance(values, Mapping):
        is_row = not any(map(pd.api.types.is_list_like, values.values()))
        return pd.DataFrame([dict(values)] if is_row else dict(values))
    if isinstance(values, np.ndarray) and values.dtype.names:
        return pd.DataFrame(np.atleast_1d(values))
    if isinstance(values, list | tuple) and values:
        if all(isinstance(row, Mapping | pd.Series) for row in values):
            return pd.DataFrame([dict(row) for row in values])
        if any(np.ma.isMaskedArray(row) for row in values):
            values = np.ma.stack(values)
    if np.ma.is_masked(values) and isinstance(values, np.ndarray):
        return np.ma.filled(values.astype(float if values.dtype.kind == "f" else object), np.nan)
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def dense(values: Any) -> Any:
    """Return a sparse matrix, tensor or frame with its zeros filled in, and all else as it is."""
    is_frame = isinstance(values, pd.DataFrame)
    is_sparse = is_frame and any(isinstance(each, pd.SparseDtype) for each in values.dtypes)
    is_tensor = isinstance(values, Tensor) and values.layout != torch.strided
    if not (is_sparse or is_tensor or issparse(values)):
        return values
    if math.prod(values.shape) > MOST_CELLS:
        raise CardcpError(
            f"The sparse data has shape {tuple(values.shape)}. It is held with its zeros, and the "
            f"limit is {MOST_CELLS:,} cells. Keep fewer columns, as with max_features or "
            "TruncatedSVD, or predict for fewer rows at a time."
        )
    if not is_frame:
        return values.to_dense() if is_tensor else values.toarray()
    columns = (c.sparse.to_dense() if hasattr(c, "sparse") else c for _, c in values.items())
    arrays = {place: column.array for place, column in enumerate(columns)}
    return pd.DataFrame(arrays, values.index).set_axis(values.columns, axis=1)


def as_row(series: "pd.Series[Any]") -> pd.DataFrame:
    return pd.DataFrame([series.tolist()], columns=series.index)


def text_of(label: Any) -> str:
    """Return a label of any type as the text that is stored for it."""
    if isinstance(label, tuple):
        label = tuple(part.item() if isinstance(part, np.generic) else part for part in label)
    return str(label)


def labels_of(values: Any) -> list[str] | None:
    """Return a data frame's column labels, or None for an array."""
    return [*map(text_of, values.columns)] if isinstance(values, pd.DataFrame) else None


def is_default(labels: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2, …, as pandas labels the columns of an array."""
    return all(label == str(place) for place, label in enumerate(labels))


def find(label: str, labels: Sequence[str]) -> list[int]:
    """Return the places of a label. Case and spacing are ignored unless one matches exactly."""
    return find_each([label], labels)[0]


def match(
    argument: str,
    given: Sequence[str] | None,
    wanted: Sequence[str] | None,
    *,
    strict: bool = False,
) -> list[int] | None:
    """Return the place among `given` of each `wanted` label, or None to go by position.

    Position decides only if there are no names to compare: a side is an array, has pandas' default
    labels, or is the only column. Wholly different names go by position with a warning, unless
    `strict`. Names that match in part are refused.
    """
    if given is None or wanted is None or list(given) == list(wanted):
        return None
    found = find_each(wanted, given)
    if all(found):
        places = [each[0] for each in found]
        if len(set(places)) < sum(map(len, found)):
            raise CardcpError(
                f"{argument} has several columns of one name, so they cannot be matched by name. "
                f"Rename them, or pass exactly these: {listed(wanted)}."
            )
        return places
    unnamed = is_default(given) or (is_default(wanted) and not any(found))
    if not strict and (unnamed or len(given) == len(wanted) == 1):
        return None
    if strict or (any(found) and not is_default(wanted)) or len(given) != len(wanted):
        absent = [label for label, each in zip(wanted, found, strict=True) if not each]
        raise CardcpError(
            f"{argument} has no column {listed(absent)}. Its columns are {listed(given)}. "
            "Rename them, or pass an array to match by position."
        )
    warn(
        f"{argument} has the columns {listed(given)} in place of {listed(wanted)}, so they are "
        "matched by position. Rename them, or pass an array."
    )
    return None


def listed(labels: Sequence[Any]) -> str:
    shown = [repr(label) for label in labels]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:4], "…", *shown[-3:]])
