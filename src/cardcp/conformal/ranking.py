"""Classes in order of probability, with ties broken by a seeded key per row and class.

Only the probabilities are sorted, never their indices, which is many times faster. Which class
has which rank is then decided by comparisons, and by keys only in rows that have ties.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cardcp.randomness import RowRandom
from cardcp.tracing import is_traced

CELLS = 2**18  # probabilities handled at once, to stay in cache


class Ranking:
    """The ranking of m rows. Ranks count from 0."""

    def __init__(self, logits: Tensor, keys: Tensor, temperature: float) -> None:
        self.p, self.keys = (logits.float() / temperature).softmax(1), keys
        self.classes = logits.shape[1]
        on_cpu = self.p.device.type == "cpu" and not is_traced()  # NumPy sorts ten times as fast
        self.rising = torch.from_numpy(np.sort(self.p.numpy())) if on_cpu else self.p.sort()[0]
        self.u = RowRandom(keys, "score").uniform(1)

    def falling(self, count: int) -> Tensor:
        """Return the `count` largest probabilities, shape (m, count), in float64."""
        return self.rising[:, -count:].flip(1).double()

    def rank_of(self, y: Tensor) -> Tensor:
        """Return the rank of each row's class `y`, shape (m,)."""
        above, at_least = self._counts(self.p.gather(1, y[:, None]))
        tied = (at_least - above > 1).nonzero()[:, 0]
        above[tied] = self.all_ranks(tied).gather(1, y[tied, None])[:, 0]
        return above

    def top(self, counts: Tensor) -> Tensor:
        """Return a mask, shape (m, C), of each row's `counts` first classes."""
        cut = self.rising.gather(1, self.classes - counts[:, None].clamp(min=1))
        members = self.p >= cut.masked_fill(counts[:, None] == 0, 2)
        tied = ((self._counts(cut)[1] > counts) & (counts > 0)).nonzero()[:, 0]
        members[tied] = self.all_ranks(tied) < counts[tied, None]
        return members

    def all_ranks(self, rows: Tensor | slice) -> Tensor:
        """Return the rank of every class in some rows, shape (rows, C)."""
        shuffled = RowRandom(self.keys[rows], "ties").uniform(self.classes).argsort(1)
        order = self.p[rows].gather(1, shuffled).argsort(dim=1, descending=True, stable=True)
        return shuffled.gather(1, order).argsort(1)

    def _counts(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return how many probabilities are above `value`, shape (m, 1), and how many reach it."""
        above = self.classes - torch.searchsorted(self.rising, value, right=True)
        return above[:, 0], self.classes - torch.searchsorted(self.rising, value)[:, 0]


def rankings(logits: Tensor, keys: Tensor, temperature: float) -> Iterator[tuple[slice, Ranking]]:
    """Rank any number of rows, a slice at a time."""
    size = max(1, CELLS // logits.shape[1])
    starts = () if is_traced() else range(0, len(logits), size)
    for rows in [slice(start, start + size) for start in starts] or [slice(None)]:
        yield rows, Ranking(logits[rows], keys[rows], temperature)
