"""Our metrics as torchmetrics `Metric`s. Shapes: n rows, N draws, d targets, C classes.

Every state is a sum over rows in float64, so the value does not depend on how the rows are cut into
batches or shared among ranks. Arguments may be tensors on any device, or NumPy arrays.
"""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from cardcp.conformal.regions import Boxes, LabelSets
from cardcp.conformal.risk import KeptLabels
from cardcp.errors import CardcpError
from cardcp.metrics import regression

Values = Tensor | ArrayLike


class _RowMean(Metric):
    """The mean over all rows of the values that `update` adds."""

    is_differentiable = False
    full_state_update = False
    total: Tensor
    rows: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("rows", torch.zeros((), dtype=torch.float64), "sum")

    def _add(self, values: Tensor) -> None:
        """Add one value for each row, shape (n,)."""
        self.total = self.total.double() + values.double().sum().to(self.device)
        self.rows = self.rows.double() + len(values)

    def compute(self) -> Tensor:
        return self.total / self.rows


class CRPS(_RowMean):
    """E|Y - y| - E|Y - Y'| / 2, averaged over targets.

    torchmetrics' own `ContinuousRankedProbabilityScore` is biased, and quadratic in the draws.
    """

    higher_is_better = False

    def update(self, draws: Values, y: Values) -> None:
        self._add(regression.crps(*_draws_and_targets(draws, y)).mean(1))


class EnergyScore(_RowMean):
    """E‖Y - y‖ - E‖Y - Y'‖ / 2. Each draw is paired with the next, so do not sort the draws."""

    higher_is_better = False

    def update(self, draws: Values, y: Values) -> None:
        self._add(regression.energy(*_draws_and_targets(draws, y)))


class PICP(_RowMean):
    """The share of targets within the central 95% of their draws."""

    def update(self, draws: Values, y: Values) -> None:
        draws, y = _draws_and_targets(draws, y)
        if len(y):
            self._add(regression.among_draws(draws, y)["inside"].double().mean(1))


class QICE(Metric):
    """The mean distance from 10% of the share of rows in each decile of their draws."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_broadcast, **kwargs})
        # The first batch widens this to one column for each target.
        self.add_state("counts", torch.zeros(regression.BINS, 1, dtype=torch.float64), "sum")

    def update(self, draws: Values, y: Values) -> None:
        draws, y = _draws_and_targets(draws, y)
        if len(y):
            counts = regression.bin_counts(regression.among_draws(draws, y)["bin"])
            self.counts = self.counts + counts.to(self.device)

    def compute(self) -> Tensor:
        return regression.qice(self.counts)


class Coverage(_RowMean):
    """The share of rows whose region holds y: its class, all its labels, or all its targets."""

    def update(self, region: Values, y: Values) -> None:
        region = torch.as_tensor(region)
        kept, y = _region(region), torch.as_tensor(y, device=region.device)
        if isinstance(kept, Boxes):
            self._add(kept.covers(_targets(y, kept.lower.shape, "ends", region.shape)))
        elif y.shape == region.shape and ((y == 0) | (y == 1)).all():
            self._add(KeptLabels(region).covers(y))
        elif y.shape == region.shape[:1] and _are_classes(y, region.shape[1]):
            self._add(kept.covers(y.long()))
        else:
            rows, classes = region.shape
            raise CardcpError(
                f"y, of shape {tuple(y.shape)}, does not fit sets of shape {(rows, classes)}. Give "
                f"each row's class as a whole number from 0 to {classes - 1}, shape ({rows},), or "
                "its labels as 0 and 1, in the shape of the sets."
            )


class SetSize(_RowMean):
    """The mean number of classes in a set, length of an interval, or volume of a box."""

    higher_is_better = False

    def update(self, region: Values) -> None:
        kept = _region(torch.as_tensor(region))
        if isinstance(kept, Boxes):  # crossed ends hold nothing
            self._add(kept.size.where((kept.lower <= kept.upper).all(1), 0))
        else:
            self._add(kept.size)


def _draws_and_targets(draws: Values, y: Values) -> tuple[Tensor, Tensor]:
    """Return draws of shape (n, N, d) and targets of shape (n, d), in float64."""
    draws = torch.as_tensor(draws, dtype=torch.float64)
    if draws.ndim not in (2, 3) or draws.shape[1] < 2:
        raise CardcpError(
            f"The draws have shape {tuple(draws.shape)}. Give two or more draws a row, in the "
            "shape (rows, draws) or (rows, draws, targets)."
        )
    full = torch.atleast_3d(draws)
    y = torch.as_tensor(y, dtype=torch.float64, device=draws.device)
    return full, _targets(y, full.shape[::2], "draws", draws.shape)


def _targets(y: Tensor, shape: torch.Size, name: str, given: torch.Size) -> Tensor:
    """Return y in `shape`, which is (n, d). A single target may also come as (n,)."""
    columns = y[:, None] if y.ndim == 1 else y
    if columns.shape != shape:
        raise CardcpError(
            f"y, of shape {tuple(y.shape)}, does not fit {name} of shape {tuple(given)}. "
            f"Give y in the shape {tuple(shape[:1] if shape[1] == 1 else shape)}."
        )
    return columns


def _region(region: Tensor) -> LabelSets | Boxes:
    if region.dtype == torch.bool and region.ndim == 2:
        return LabelSets(region)
    if region.dtype != torch.bool and region.ndim in (2, 3) and region.shape[-1] == 2:
        return Boxes(*(region[:, None] if region.ndim == 2 else region).double().unbind(2))
    raise CardcpError(
        f"The region has shape {tuple(region.shape)} and type {region.dtype}. Give sets as bools "
        "of shape (rows, classes), or ends as numbers of shape (rows, 2) or (rows, targets, 2)."
    )


def _are_classes(y: Tensor, classes: int) -> bool:
    return bool(((y == y.long()) & (y >= 0) & (y < classes)).all())


def _gather_broadcast(state: Tensor, group: Any = None) -> list[Tensor]:
    """Gather the ranks' counts. A rank that saw no rows still has a single column of zeros."""
    return list(torch.broadcast_tensors(*gather_all_tensors(state, group)))
