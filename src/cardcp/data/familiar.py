"""Which raw values of a table are new to the model, and which column each input came from.

Shapes: n rows, p columns, q encoded inputs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cardcp.data.columns import PERIODS, Category, Column, Date, Number

FAR_DAYS = 20 * PERIODS[-1]  # later dates are expected, so only one this far out counts as new
SAME = 1e-6  # a constant that is saved in single precision may change by this share


class Familiar:
    """The layout of the encoded inputs, and the raw values that each column knows.

    Attributes:
        owners: The column of each input, shape (q,).
        ranged: A mask of the inputs that are a number's value, shape (q,).
        steady: A mask of the inputs that are not a date's, and so should not move with time.
        blank: The inputs of a row in which every value is unknown, shape (q,).
        shares: Each column's share of training rows in pooled levels, which are `unseen`: (p,).
        learned: A mask of the columns whose pooled levels have an input of their own, shape (p,).
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns, widths = columns, torch.tensor([c.width for c in columns], dtype=torch.long)
        self.owners, firsts = torch.repeat_interleave(widths), widths.cumsum(0) - widths
        self._firsts = None if len(firsts) == len(self.owners) else firsts
        self.ranged = torch.zeros(len(self.owners), dtype=torch.bool)
        self.ranged[firsts[[isinstance(c, Number) and not c.unused for c in columns]]] = True
        self.steady = torch.tensor([c.kind != "date" for c in columns])[self.owners]
        self.blank = torch.zeros(len(self.owners))
        for first, column in zip(firsts.tolist(), columns, strict=True):
            if isinstance(column, Category):
                unseen = column.encode(torch.tensor(len(column.levels)))
                self.blank[first : first + column.width] = unseen
        self.shares = torch.tensor([getattr(c, "pooled", 0.0) for c in columns]).double()
        self.learned = torch.tensor([getattr(c, "marks", False) for c in columns])
        self._gapless = torch.tensor([not getattr(c, "gaps", True) for c in columns])
        self._gapless &= torch.tensor([getattr(c, "unused", None) != "copy" for c in columns])
        self._low, self._high = torch.tensor([*map(_seen_range, columns)], dtype=torch.float64).T

    def unseen(self, x: Tensor) -> Tensor:
        """Mask, (n, p), the new levels and gaps, far dates and changed constants of raw rows."""
        return (x < self._low) | (x > self._high) | (x.isnan() & self._gapless)

    def by_column(self, values: Tensor) -> Tensor:
        """Turn (n, q) into (n, p) by each column's first input, which alone can be `ranged`."""
        return values if self._firsts is None else values[:, self._firsts]

    def raw_ends(self, ends: Tensor) -> Tensor:
        """Decode the inputs' ranges, (2, q), to raw ones, (2, p). Only numbers get finite ones."""
        raw = torch.tensor([[-math.inf], [math.inf]]).double().repeat(1, len(self.shares))
        for place, own in zip(self.owners[self.ranged].tolist(), ends.T[self.ranged], strict=True):
            column = self._columns[place]
            assert isinstance(column, Number)
            own = column.mean + column.scale * own
            raw[:, place] = column.centre + (column.knee * own.sinh() if column.knee else own)
        return raw


def _seen_range(column: Column) -> tuple[float, float]:
    """Return the least and the greatest raw value that `unseen` accepts."""
    if isinstance(column, Category):
        return 0, len(column.levels) - 1
    if isinstance(column, Date):
        margin = max(FAR_DAYS, column.last - column.first)
        low = column.first - margin if column.early is None else -math.inf
        return low, column.last + margin if column.late is None else math.inf
    margin = SAME * abs(column.centre) if column.unused == "constant" else math.inf
    return column.centre - margin, column.centre + margin
