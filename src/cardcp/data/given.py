"""Keeping the user's original X with the raw rows, for an f_φ that is their own estimator."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse, vstack
from torch import Tensor

from cardcp.data.names import as_row, find, is_default, labels_of, plain
from cardcp.tables import Levels
from cardcp.tables.cells import spell

CATEGORY = "category of "  # a categorical dtype is stored as this, then the dtype of its levels


class GivenRows(Tensor):
    """Raw rows, shape (n, p), with the same rows as the user gave them.

    Indexing rows and `torch.cat` keep both. Any other operation returns a plain tensor.

    Attributes:
        given: A frame, an array or a sparse matrix. None for placeholders from `new_zeros`.
    """

    given: Any

    @classmethod
    def of(cls, rows: Tensor, given: Any) -> Self:
        self = rows.as_subclass(cls)
        self.given = given
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            found = func(*args, **kwargs or {})
        if func is Tensor.new_zeros:
            return cls.of(found, None)
        if func is torch.cat and all(isinstance(part, cls) for part in args[0]):
            return cls.of(found, _joined([part.given for part in args[0]]))
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and found.ndim == 2:
            rows, index = args
            if not isinstance(index, tuple):
                return cls.of(found, None if rows.given is None else take(rows.given, index))
        return found


@dataclass(frozen=True)
class Given:
    """The columns and dtypes of the X that an estimator trained on. New rows are converted to them.

    Attributes:
        names: The model's name for each column, in order.
        kinds: The kind of each column that new rows must have.
        labels: A frame's own labels, as text. None for an array.
        dtypes: Of each column, if X came from Python. A file gives numbers, words and dates.
        indexed: Whether X and y were both pandas objects.
    """

    names: list[str]
    kinds: dict[str, Any]
    labels: list[str] | None
    dtypes: list[str] | None = None
    indexed: bool = False

    @classmethod
    def of(cls, x: Any, y: Any, names: list[str], kinds: dict[str, Any]) -> Self:
        """Describe an X and a y from Python."""
        if not isinstance(x := _as_table(x), pd.DataFrame):
            return cls(names, kinds, None, [str(x.dtype)] * len(names))
        dtypes = [f"{CATEGORY}{d.categories.dtype}" if d == "category" else d for d in x.dtypes]
        return cls(names, kinds, labels_of(x), [*map(str, dtypes)], hasattr(y, "iloc"))

    def from_python(self, x: Any) -> Any:
        """Return X as it is, but with the columns in the order and under the labels of `fit`."""
        x, labels = _as_table(x), self.labels
        if labels is None:
            return x.to_numpy() if isinstance(x, pd.DataFrame) else x
        if not isinstance(x, pd.DataFrame):
            x = pd.DataFrame(x.toarray() if issparse(x) else x).infer_objects()
        if (own := labels_of(x) or []) != labels:
            places = {label: found[0] for label in labels if (found := find(label, own))}
            places = places or {label: place for place, label in enumerate(labels)}
            x = x.iloc[:, [*places.values()]].set_axis([*places], axis=1)
            x = x.set_axis([*map(int, places)], axis=1) if is_default(labels) else x
        coded = {n for n, d in zip(labels, self.dtypes or (), strict=False) if CATEGORY in d}
        lost = [n for n, dtype in x.dtypes.items() if n in coded and dtype != "category"]
        return x.astype(dict.fromkeys(lost, "category")) if lost else x

    def from_file(self, frame: pd.DataFrame, levels: Mapping[str, Any]) -> Any:
        """Return the estimator's X from a file's columns. `levels` has each category's levels."""
        columns = {}
        for place, name in enumerate(self.names):
            if name in self.kinds:
                values = frame[name]
                if name in levels:
                    known = Levels(levels[name])
                    values = values.map({v: known.find(v) for v in values.dropna().unique()})
                if self.kinds[name] in ("category", "identifier"):
                    values = values.astype(object).where(values.notna(), np.nan)
                label = self.labels[place] if self.labels else place
                columns[label] = _typed(values, self.dtypes[place]) if self.dtypes else values
        table = pd.DataFrame(columns).reset_index(drop=True)
        return table if self.labels else table.to_numpy()


def take(x: Any, rows: Any) -> Any:
    """Return a copy of some rows of a frame, an array or a sparse matrix."""
    places = np.arange(*rows.indices(x.shape[0])) if isinstance(rows, slice) else np.asarray(rows)
    return x.iloc[places] if isinstance(x, pd.DataFrame) else x[places]


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts)
    return vstack(parts, "csr") if issparse(parts[0]) else np.concatenate(parts)


def _as_table(x: Any) -> Any:
    if issparse(x):
        return x.tocsr()
    x = plain(as_row(x) if isinstance(x, pd.Series) else x)
    if isinstance(x, pd.DataFrame):
        return x
    array = np.asarray(x)
    return np.array(x, object) if array.dtype.kind == "U" and array is not x else array


def _typed(values: pd.Series, dtype: str) -> pd.Series:
    """Return a file's column with the type of values that it had in Python."""
    inner = dtype.removeprefix(CATEGORY).lower()
    if inner.startswith("bool"):
        values = values.map({"true": True, "false": False})
    elif inner.startswith(("int", "uint", "float", "double")):
        with suppress(ValueError):
            values = pd.to_numeric(values)
    elif inner.startswith("str") and values.dtype.kind in "fM":
        values = values.map(spell, na_action="ignore")
    return values.astype("category") if CATEGORY in dtype else values
