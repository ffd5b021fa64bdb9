"""The warning that more rows are novel than chance allows."""

import math

import torch
from scipy.special import betaln
from torch import Tensor

from cardcp.errors import warn
from cardcp.report.formats import shortened
from cardcp.runs.novelty import MOST_NAMED, Novel, Novelty

CHANCES = {0.0: 0.005, 0.05: 0.001, 0.25: 0.001, 0.5: 0.001}  # of a false warning, at each p-value


class Watch:
    """Counts the novel rows of a file or a call, a batch at a time."""

    def __init__(self, novelty: Novelty) -> None:
        self.novelty, self.rows, total = novelty, 0, len(novelty.scores) + 1
        self.ranks = torch.tensor([max(1, math.floor(level * total)) for level in CHANCES])
        columns = len(novelty.table.features) if novelty.table else 1
        self.counts = torch.zeros(columns, len(CHANCES), dtype=torch.long)

    def add(self, novel: Novel) -> Novel:
        ranks = (novel.p_value * (len(self.novelty.scores) + 1)).round()
        self.counts.index_add_(0, novel.column.clamp(min=0), (ranks[:, None] <= self.ranks).long())
        self.rows += len(ranks)
        return novel

    def finish(self) -> None:
        """Warn if more rows are novel than chance allows."""
        total, m = len(self.novelty.scores) + 1, self.rows
        if not self.novelty.warns:
            return
        found = []
        for level, rank, counts in zip(CHANCES, self.ranks.tolist(), self.counts.T, strict=True):
            count = int(counts.sum())
            is_clear = not self.novelty.grouped or (level <= 0.05 and count > m / 2)
            if is_clear and at_least(count, m, rank, total) <= CHANCES[level]:
                found.append((count, rank, counts))
        if not found:
            return
        count, rank, counts = max(found, key=lambda each: each[0] - m * each[1] / total)
        warn(
            f"{count:,} of {m:,} rows are unlike the calibration rows{self._blamed(counts)}, where "
            f"chance explains {m * rank / total:,.1f}. Coverage may not hold for them. Look for "
            "wrong units, spellings or codes for missing values in the rows of least novelty "
            "p-value, or calibrate on rows like them."
        )

    def _blamed(self, counts: Tensor) -> str:
        if self.novelty.table is None:
            return ""
        order = counts.argsort(descending=True, stable=True)
        names = self.novelty.names(order[counts[order] > counts.max() / 4])
        return f" in {shortened([*map(str, names[:MOST_NAMED])], len(names))}"


def at_least(count: int, rows: int, rank: int, total: int) -> float:
    """Return the chance that `count` or more of some `rows` have a p-value up to rank / total.

    They share the calibration rows, so their number is beta-binomial.
    """
    if count * total <= rows * rank:
        return 1.0  # which is no more than is expected, and far from any level
    k = torch.arange(count, rows + 1).double().numpy()
    ways = -math.log(rows + 1) - betaln(k + 1, rows - k + 1)
    logs = ways + betaln(k + rank, rows - k + total - rank) - betaln(rank, total - rank)
    return torch.from_numpy(logs).exp().sum().item()
