"""Conformal p-values for how unlike the calibration rows a new row is, and the warning of many.

A row's p-value is (1 + the calibration rows that are at least as surprising) / (n + 1), as in
Bates, Candès, Lei, Romano and Sesia (2023). For a row like them, P(p ≤ α) ≤ α. That needs an
`Extent` of other rows: the model's own, of its training rows, or else one of half of these.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from scipy.special import betaln
from torch import Tensor
from torch.nn.functional import normalize

from cardcp.conformal.extent import BLOCK, Extent
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import warn

BEYOND_ALL = 5.0  # added to the surprise of a value that no training row had
CLEAR = math.log(20)  # an input of this surprise is blamed, however the others fit together
CHANCES = {0.0: 0.005, 0.05: 0.0025, 0.25: 0.0025}  # of a false warning, at each p-value counted
MOST_NAMED = 8  # columns, in a warning
NO_COLUMN = -1


class Novel(NamedTuple):
    """Each row's p-value, and the number of the column most to blame: both of shape (n,)."""

    p_value: Tensor
    column: Tensor


@dataclass(frozen=True)
class Novelty:
    """The part of a calibration that judges x alone.

    Attributes:
        table: The encoding of a table's raw rows. Without it, the rows are f_φ's features.
        scores: The calibration rows' surprises, sorted.
        warns: False if the method allows for rows unlike these.
    """

    extent: Extent
    table: Preprocessing | None
    scores: Tensor
    warns: bool = True

    @classmethod
    def halved(cls, rows: Tensor | None, table: Preprocessing | None) -> Self | None:
        """Let half of some rows give the extent, and the others the scores, if there are enough."""
        if rows is None or len(rows) < 2 * BLOCK:
            return None
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        inputs = _inputs(rows[order[::2]], table)
        ranged = table.familiar.ranged if table else torch.zeros(inputs.shape[1], dtype=torch.bool)
        extent = Extent.of(inputs, ranged)
        return cls(extent, table, surprises(extent, table, rows[order[1::2]])[0].sort().values)

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor], known: Preprocessing) -> Self:
        extent = Extent(*(tensors[name] for name in Extent._fields))
        table = known if tensors["of_table"] else None
        return cls(extent, table, tensors["scores"], bool(tensors["warns"]))

    def tensors(self) -> dict[str, Tensor]:
        flags = {"of_table": self.table is not None, "warns": self.warns}
        own = {name: torch.tensor(flag) for name, flag in flags.items()}
        return self.extent._asdict() | own | {"scores": self.scores}

    def __call__(self, x: Tensor, features: Tensor | None = None) -> Novel:
        rows = x if self.table else features
        assert rows is not None
        scores, columns = surprises(self.extent, self.table, rows)
        total = len(self.scores) + 1
        return Novel((total - torch.searchsorted(self.scores, scores)).double() / total, columns)

    def names(self, columns: Tensor) -> list[str | None]:
        features = self.table.features if self.table else []
        return [None if j == NO_COLUMN else features[j].name for j in columns.tolist()]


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
        tests = zip(CHANCES.values(), self.ranks.tolist(), self.counts.T, strict=True)
        found = [
            (int(counts.sum()), rank, counts)
            for chance, rank, counts in tests
            if self.novelty.warns and at_least(int(counts.sum()), m, rank, total) <= chance
        ]
        if not found:
            return
        count, rank, counts = found[0]
        warn(
            f"{count:,} of {m:,} rows are unlike the calibration rows{self._blamed(counts)}, where "
            f"chance explains {m * rank / total:,.1f}. Coverage may not hold for them. Look for "
            "wrong units, spellings or codes for missing values in the rows of least novelty "
            "p-value, or calibrate on rows like them."
        )

    def _blamed(self, counts: Tensor) -> str:
        order = counts.argsort(descending=True, stable=True)
        names = (
            self.novelty.names(order[counts[order] > counts.max() / 4])
            if self.novelty.table
            else []
        )
        more = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
        return f" in {', '.join(map(str, names[:MOST_NAMED]))}{more}" if names else ""


def surprises(extent: Extent, table: Preprocessing | None, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's score, and the column to blame.

    The score has single precision, so that equal rows tie in any batches.
    """
    whole, misfits = extent.row_surprises(inputs := _inputs(rows, table))
    if table is None:
        return whole.float(), torch.full((len(whole),), NO_COLUMN)
    familiar = table.familiar
    of_unseen = (-familiar.shares.log()).clamp(max=extent.rows.log() + BEYOND_ALL)
    own = familiar.by_column(extent.input_surprises(extent.beyond(inputs)))
    worst, column = own.maximum(familiar.unseen(rows) * of_unseen).max(1)
    is_clear = (worst > 0) & (worst >= whole.clamp(max=CLEAR))
    column = column.where(is_clear, familiar.owners[misfits.argmax(1)])
    return whole.maximum(worst.where(worst > 0, -math.inf)).float(), column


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


def _inputs(rows: Tensor, table: Preprocessing | None) -> Tensor:
    """A table's inputs but for its dates, or the features' direction beside their log length."""
    if table:
        return (table.encode_x(rows) * table.familiar.steady).double()
    rows = rows.double()
    lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-12).log() / math.sqrt(rows.shape[1])
    return torch.cat([normalize(rows), lengths], 1)
