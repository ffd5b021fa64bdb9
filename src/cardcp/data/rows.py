"""Raw rows, and the hashes by which they are known again."""

import hashlib
from typing import Any, NamedTuple

from torch import Tensor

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
