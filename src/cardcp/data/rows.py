"""Raw rows, and the hashes by which they are known again."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp.data.columns import as_numbers
from cardcp.randomness import row_keys


class Rows(NamedTuple):
    """Raw inputs with their targets, shape (n, d), or class numbers, shape (n,).

    The inputs are numbers, shape (n, p), or `Images`.
    """

    x: Any
    y: Tensor

    def take(self, rows: Any) -> "Rows":
        return Rows(self.x[rows], self.y[rows])

    def keys(self) -> Tensor:
        """Hash each row with its target, shape (n,), to know it again in other data."""
        x = row_keys(self.x, 0) if isinstance(self.x, Tensor) else self.x.keys
        return x + row_keys(self.y[:, None] if self.y.ndim == 1 else self.y, 1)


def fingerprint(rows: Rows, names: Any = None) -> str:
    """Hash the values in single precision, which a re-saved file or another machine keeps."""
    return hashlib.sha256(repr(names).encode() + rows.keys().numpy().tobytes()).hexdigest()[:16]


def table_fingerprint(inputs: pd.DataFrame, y: Tensor, classes: Any) -> str:
    """Unlike parsed rows, it does not depend on which levels the split trains on."""
    x, levels = np.empty(inputs.shape, np.float32), []
    for j, (_, values) in enumerate(inputs.items()):
        if isinstance(values.dtype, pd.CategoricalDtype):
            x[:, j], found = pd.factorize(values)
            levels.append(list(found))
        else:
            with np.errstate(over="ignore"):
                x[:, j] = as_numbers(values)
    return fingerprint(Rows(torch.from_numpy(x), y), names=[list(inputs), levels, classes])
