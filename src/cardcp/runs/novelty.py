"""Conformal p-values for how unlike the calibration rows a new row is.

A row's p-value is (1 + the calibration rows that are at least as surprising) / (n + 1), as in
Bates, Candès, Lei, Romano and Sesia (2023). For a row like them, P(p ≤ α) ≤ α. That needs an
`Extent` fitted to other rows, usually the model's training rows. If the model has none, or the
calibration rows differ from them, as later years do, half of the calibration rows are used for it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cardcp.conformal.extent import BLOCK, TAIL, Extent
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import warn
from cardcp.report.formats import shortened

BEYOND_ALL = 5.0  # added to the surprise of a value that no training row had
CLEAR = math.log(20)  # a column this surprising is blamed, even if the whole row is more so
MOVED = 0.2  # the data has shifted if this share of a column's calibration values is new
MOST_NAMED = 8  # columns, in a warning
NO_COLUMN = -1
NUMBERS = 2**22  # the most cells that are scored at once


class Novel(NamedTuple):
    """Each row's p-value, and the number of the column most to blame: both of shape (n,)."""

    p_value: Tensor
    column: Tensor


@dataclass(frozen=True)
class Novelty:
    """Gives each row's novelty p-value, from its x alone. It is stored with a calibration.

    Attributes:
        table: The encoding of a table's raw rows. Without it, the rows are f_φ's features.
        shares: How often each of its columns has a value that training never had, shape (p,).
            A column whose share is 1 is not watched.
        scores: The calibration rows' surprises, sorted.
        warns: False if the method allows for rows unlike these.
        grouped: Whether rows come in groups, so that their p-values are not independent.
    """

    extent: Extent
    table: Preprocessing | None
    shares: Tensor
    scores: Tensor = field(default_factory=lambda: torch.empty(0))
    warns: bool = True
    grouped: bool = False

    @classmethod
    def of_training(cls, extent: Extent, table: Preprocessing) -> Self:
        """Use the extent of the training rows. `scoring` then adds the calibration rows."""
        return cls(extent, table, table.familiar.shares)

    @classmethod
    def halved(
        cls, rows: Tensor | None, table: Preprocessing | None, trained: bool = False
    ) -> Self | None:
        """Fit the extent to half of the rows, and score the others. None if there are too few.

        If the model `trained` on them, nearly constant columns are ignored: these rows set their
        scale, and so look more usual in them than new rows would.
        """
        if rows is None or len(rows) < 2 * BLOCK:
            return None
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        first, shares = rows[order[::2]], torch.empty(0)
        if table:
            shares = table.familiar.shares.maximum(table.familiar.unseen(first).double().mean(0))
            if trained:
                varied = (rows != rows.mode(0).values).sum(0)
                shares[varied < min(TAIL, len(rows) / 4)] = 1
        inputs = _inputs(first, table, shares)
        ranged = table.familiar.ranged if table else torch.zeros(inputs.shape[1], dtype=torch.bool)
        return cls(Extent.of(inputs, ranged), table, shares).scoring(rows[order[1::2]])

    @classmethod
    def restored(cls, tensors: Mapping[str, Tensor], known: Preprocessing) -> Self:
        extent = Extent(*(tensors[name] for name in Extent._fields))
        table, flags = known if len(tensors["shares"]) else None, tensors["flags"].tolist()
        return cls(extent, table, tensors["shares"], tensors["scores"], *flags)

    def tensors(self) -> dict[str, Tensor]:
        flags = torch.tensor([self.warns, self.grouped])
        own = {"shares": self.shares, "scores": self.scores, "flags": flags}
        return self.extent._asdict() | own

    def scoring(self, rows: Tensor) -> Self:
        """Return a copy that has the scores of these calibration rows."""
        scores = torch.cat([self.surprises(some)[0] for some in _chunks(rows)])
        return replace(self, scores=scores.sort().values)

    def __call__(self, x: Tensor, features: Tensor | None = None) -> Novel:
        rows = x if self.table else features
        assert rows is not None
        (scores, columns), total = self.surprises(rows), len(self.scores) + 1
        return Novel((total - torch.searchsorted(self.scores, scores)).double() / total, columns)

    def surprises(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's score, and the column to blame.

        The score has single precision, so that equal rows tie in any batches.
        """
        extent = self.extent
        whole, misfits = extent.row_surprises(inputs := _inputs(rows, self.table, self.shares))
        if self.table is None:
            return whole.float(), torch.full(whole.shape, NO_COLUMN)
        familiar = self.table.familiar
        of_unseen = (-self.shares.log()).clamp(max=extent.rows.log() + BEYOND_ALL)
        own = familiar.by_column(extent.input_surprises(extent.beyond(inputs)))
        worst, column = own.maximum(familiar.unseen(rows) * of_unseen).max(1)
        is_clear = (worst > 0) & (worst >= whole.clamp(max=CLEAR))
        column = column.where(is_clear, familiar.owners[misfits.argmax(1)])
        return whole.maximum(worst.where(worst > 0, -math.inf)).float(), column

    def names(self, columns: Tensor) -> list[str | None]:
        features = self.table.features if self.table else []
        return [None if j == NO_COLUMN else features[j].name for j in columns.tolist()]


def calibrated_novelty(
    own: Novelty | None,
    scores: Tensor,
    rows: Tensor | None,
    known: Preprocessing,
    features: Tensor | None,
) -> Novelty | None:
    """Calibrate the model's `own` novelty, or use `halved` if it has none or the data has shifted.

    Args:
        scores: The calibration rows' surprises under `own`, if the rows were streamed.
        rows: The raw rows, if they are a table in memory.
    """
    if rows is None:
        return replace(own, scores=scores.sort().values) if own else Novelty.halved(features, None)
    if _have_moved(rows, known, own.extent if own else None) or not own:
        return Novelty.halved(rows, known)
    return own.scoring(rows)


def _have_moved(rows: Tensor, table: Preprocessing, extent: Extent | None) -> bool:
    """Return whether many calibration rows lie outside the training values. Warn if most do."""
    familiar, n = table.familiar, len(rows)
    counts = torch.zeros(len(table.features))
    for some in _chunks(rows):
        is_new = familiar.unseen(some) & ~familiar.learned
        if extent:
            is_new |= familiar.by_column(extent.beyond(table.encode_x(some)).amax(0)) > 0
        counts += is_new.sum(0)
    if most := [c.name for c, k in zip(table.features, counts, strict=True) if k > n / 2 + BLOCK]:
        named = shortened(most[:MOST_NAMED], len(most))
        warn(
            f"Most calibration rows are unlike the training rows in {named}. Coverage is "
            "then for rows like these. Unless that is meant, check their units and spellings."
        )
    return bool(counts.max() > MOVED * n + BLOCK)


def _chunks(rows: Tensor) -> Sequence[Tensor]:
    return rows.split(max(1, NUMBERS // rows.shape[1]))


def _inputs(rows: Tensor, table: Preprocessing | None, shares: Tensor) -> Tensor:
    """Return a table's encoded inputs without dates, or the features' direction and log norm."""
    if table:
        watched = table.familiar.steady & (shares < 1)[table.familiar.owners]
        return (table.encode_x(rows) * watched).double()
    rows = rows.double()
    lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-12).log() / math.sqrt(rows.shape[1])
    return torch.cat([normalize(rows), lengths], 1)
