"""Raw rows, and the hashes by which they are recognised later."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp.batch import y_keys
from cardcp.data.columns import as_numbers
from cardcp.randomness import RowRandom, row_keys

HASH = 16  # characters of a fingerprint, before its checksum
NOISE = 1e-12  # the relative change in each value that saving a file again may bring


@dataclass(frozen=True)
class Hashed:
    """Stands in for inputs that stay in a user's loader: a hash of each row's x, shape (n,)."""

    keys: Tensor

    def __getitem__(self, rows: Any) -> "Hashed":
        return Hashed(self.keys[rows])


class Rows(NamedTuple):
    """Raw inputs with their targets, shape (n, d), or class numbers, shape (n,).

    The inputs are numbers, shape (n, p), or `Images`, or `Hashed`.
    """

    x: Any
    y: Tensor

    def take(self, rows: Any) -> "Rows":
        return Rows(self.x[rows], self.y[rows])

    def keys(self) -> Tensor:
        """Hash each row with its target, shape (n,), to recognise it in other data."""
        x = row_keys(self.x, 0) if isinstance(self.x, Tensor) else self.x.keys
        return x + y_keys(self.y)


def fingerprint(rows: Rows, names: Any = None) -> str:
    """Return a hash of the values in single precision, and a checksum of their further digits.

    A spreadsheet, a CSV parser or another machine changes the last digits of a double, so these
    cannot be hashed. Compare fingerprints with `same_rows`.
    """
    inputs = [rows.x] if isinstance(rows.x, Tensor) else []
    digest = hashlib.sha256(repr(names).encode() + rows.keys().numpy().tobytes())
    return f"{digest.hexdigest()[:HASH]}{round(_checksum(*inputs, rows.y) / NOISE):+}"


def same_rows(one: str | None, other: str | None) -> bool:
    """Whether two fingerprints are of the same values. Checksums count only if both have one."""
    if one is None or other is None or str(one)[:HASH] != str(other)[:HASH]:
        return False
    sums = str(one)[HASH:], str(other)[HASH:]
    return not all(sums) or abs(int(sums[0]) - int(sums[1])) <= 2


def table_fingerprint(inputs: pd.DataFrame, y: Tensor, classes: Any) -> str:
    """Return a table's fingerprint. It does not depend on the split, as parsed rows would."""
    x, levels = np.empty(inputs.shape), []
    for j, (_, values) in enumerate(inputs.items()):
        if isinstance(values.dtype, pd.CategoricalDtype):
            x[:, j], found = pd.factorize(values)
            levels.append(list(found))
        else:
            x[:, j] = as_numbers(values)
    return fingerprint(Rows(torch.from_numpy(x), y), names=[list(inputs), levels, classes])


def _checksum(*tables: Tensor) -> float:
    """Return Σ w log|value| / √N over all N cells, with fixed weights w of about ±1.

    Changing every value by a share δ moves it by about δ, and changing one by about δ / √N.
    """
    total, cells = 0.0, 0
    for table in tables:
        values = table[:, None] if table.ndim == 1 else table
        by_row, by_column = (_weights(size, f"{cells} {i}") for i, size in enumerate(values.shape))
        step = max(1, 2**16 // max(1, values.shape[1]))
        for rows, weights in zip(values.split(step), by_row.split(step), strict=True):
            logs = rows.double().abs().log().nan_to_num(0, 0, 0)
            total += (logs * by_column * weights[:, None]).numpy().sum()
        cells += values.numel()
    return float(total / max(1, cells) ** 0.5)


def _weights(count: int, purpose: str) -> Tensor:
    """Return fixed random weights of either sign. Their size is 2/3 to 4/3, so all cells count."""
    u = 2 * RowRandom(torch.arange(count), purpose).uniform() - 1
    return (u + u.sign()) / 1.5
