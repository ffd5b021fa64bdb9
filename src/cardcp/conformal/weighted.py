"""Calibration scores by segment and with weights, and the thresholds and p-values that they give.

A new row of weight w is compared with the rows of its own segment (Mondrian CP), and itself counts
as a score of +∞ (Tibshirani, Barber, Candès and Ramdas 2019):

    p(v) = (w + Σ_i w_i · 1[V_i ≥ v]) / (w + Σ_i w_i).

Its threshold is the largest v with p(v) > alpha. With equal weights that is split CP's.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.prediction import Segments


@dataclass(frozen=True)
class WeightedScores:
    """The calibration scores and their weights, shape (n,), sorted by segment and then by score.

    `counts` has the size of each segment, and is empty if there are no segments.
    """

    scores: Tensor
    weights: Tensor
    counts: Mapping[str, int]

    @classmethod
    def of(cls, scores: Tensor, weights: Tensor, segments: Segments | None) -> Self:
        members = {} if segments is None else segments.members()
        groups = [rows.to(scores.device) for rows in members.values()]
        order = torch.cat([rows[scores[rows].argsort()] for rows in groups] or [scores.argsort()])
        return cls(scores[order], weights[order], {k: len(rows) for k, rows in members.items()})

    def thresholds(self, weights: Tensor, segments: Segments | None, alpha: float) -> Tensor:
        """Return the threshold of each new row, shape (m,), given its weight and its segment."""
        found = torch.empty_like(weights)
        for rows, scores, below in self._by_segment(segments, weights):
            needed = (1 - alpha) * (below[-1] + weights[rows]) * (1 - 1e-12)  # for rounding
            place = torch.searchsorted(below[1:], needed.clamp(min=1e-300))
            found[rows] = pad(scores, (0, 1), value=math.inf)[place]
        return found

    def p_values(self, values: Tensor, weights: Tensor, segments: Segments | None) -> Tensor:
        """Return p(v) for some scores of each new row, shape (m, C)."""
        found = torch.empty_like(values)
        for rows, scores, below in self._by_segment(segments, weights):
            total = below[-1] + weights[rows, None]
            smaller = below[torch.searchsorted(scores, values[rows].contiguous())]
            found[rows] = ((total - smaller) / total).nan_to_num(1.0)
        return found

    def _by_segment(
        self, segments: Segments | None, like: Tensor
    ) -> Iterator[tuple[Tensor | slice, Tensor, Tensor]]:
        """Yield each segment's new rows, its scores, and their cumulative weights from 0."""
        sizes = [*self.counts.values()] or [len(self.scores)]
        parts = zip(self.scores.split(sizes), self.weights.split(sizes), strict=True)
        known = dict(zip(self.counts or [""], parts, strict=True))
        members = {"": slice(None)} if segments is None else segments.members()
        for name, rows in members.items():
            scores, weights = known.get(name, (like[:0], like[:0]))
            yield rows, scores.to(like), pad(weights.to(like).cumsum(0), (1, 0))


def effective_rows(weights: Tensor) -> float:
    """Return (Σ w)² / Σ w²: the number of equally weighted rows that would be as precise."""
    weights = weights / weights.max()
    return (weights.sum().square() / weights.square().sum()).nan_to_num().item()
