"""The batch: what every datamodule gives, and what training, calibration and evaluation read."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from cardcp.errors import CardcpError
from cardcp.randomness import derive_seed, row_keys


class Batch(NamedTuple):
    """Some rows. A plain pair (x, y) is accepted wherever a `Batch` is.

    Attributes:
        x: A tensor of any shape or a dict of them, with the rows on the first axis. A `collate_fn`
            may make anything else that the backbone reads.
        y: The targets, with the rows on the first axis.
        id: A whole number or a string for each row, which stays the same in every epoch.
            Our datamodules replace it by the row's index into `Folds.held_out`.
        weight: How much each row counts in training.
        group: Like `id`, for rows that must stay together in a split and in a fold.
    """

    x: Any
    y: Any = None
    id: Any = None
    weight: Any = None
    group: Any = None

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """Take a `Batch`, a pair (x, y), a dict with a `Batch`'s keys, or x alone."""
        if isinstance(batch, cls):
            return batch
        if isinstance(batch, Mapping) and "x" in batch and batch.keys() <= {*cls._fields}:
            return cls(**batch)
        if not isinstance(batch, list | tuple) or isinstance(batch, PackedSequence):
            return cls(batch)
        if not 0 < len(batch) <= 2:
            raise CardcpError(
                f"A batch has {len(batch)} parts, and must be a pair (x, y) or a cardcp.Batch. "
                "Put several inputs in a dict, as x."
            )
        return cls(*batch)

    @classmethod
    def joined(cls, batches: Iterable["Batch"]) -> "Batch":
        """Return all the rows in one batch. Each x must be a tensor, unless there is one batch."""
        first, *rest = batches
        if not rest:
            return first
        columns = zip(first, *rest, strict=True)
        return cls(*(None if parts[0] is None else torch.cat(parts) for parts in columns))

    def take(self, rows: Any) -> "Batch":
        """Return some rows, chosen by a slice, by their numbers or by a mask."""
        return Batch(*(None if part is None else _take(part, rows) for part in self))


class Features(NamedTuple):
    """A frozen backbone's cached outputs, shape (n, any), which stand in for x."""

    values: Tensor


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device, /) -> Any: ...


def moved(x: Any, device: torch.device) -> Any:
    """Return an x of any form on a device."""
    if isinstance(x, Tensor):
        return x.to(device)
    return apply_to_collection(x, _Movable, lambda part: part.to(device))


def parts_of(x: Any) -> list[Any]:
    """Return the tensors within an x, and any other objects. A dict's are sorted by name."""
    if isinstance(x, Mapping):
        return [part for name in sorted(x, key=str) for part in parts_of(x[name])]
    if isinstance(x, list | tuple) and not isinstance(x, PackedSequence):
        return [part for each in x for part in parts_of(each)]
    return [x]


def has_rows(x: Any, n: int) -> bool:
    """Whether x is made of tensors with n rows on their first axis, so that rows can be taken."""
    return all(isinstance(part, Tensor) and part.shape[:1] == (n,) for part in parts_of(x))


def flattened(x: Any) -> Tensor:
    """Flatten and concatenate the tensors of an x, to shape (n, p)."""
    if isinstance(x, Tensor) and x.ndim == 2:
        return x
    return torch.cat([part.reshape(part.shape[0], -1).double() for part in parts_of(x)], 1)


def layout_of(x: Any) -> dict[str, list[Any]] | None:
    """Return the dtype and row shape of each tensor of x, by its key. A lone tensor's is ""."""
    parts = x if isinstance(x, Mapping) else {"": x}
    if not all(isinstance(key, str) and isinstance(part, Tensor) for key, part in parts.items()):
        return None
    return {k: [str(v.dtype).removeprefix("torch."), *v.shape[1:]] for k, v in parts.items()}


def x_keys(x: Any, n: int) -> Tensor:
    """Hash each of the n rows of any x. Padding a row with zeros does not change its hash."""
    if isinstance(x, PackedSequence):
        x = pad_packed_sequence(x, batch_first=True)[0]
    if isinstance(x, Tensor) and x.shape[:1] == (n,):
        return row_keys(x.detach().cpu().reshape(n, -1), 0)
    if isinstance(x, list | tuple) and len(x) == n and not has_rows(x, n):  # an entry for each row
        return torch.cat([_entry_key(entry) for entry in x])
    if isinstance(x, Mapping | list | tuple):
        named = x.items() if isinstance(x, Mapping) else enumerate(x)
        keys = [x_keys(part, n) * (derive_seed(str(name)) | 1) for name, part in named]
        return torch.stack([torch.zeros(n, dtype=torch.long), *keys]).sum(0)
    return torch.zeros(n, dtype=torch.long)


def y_keys(y: Tensor, seed: int = 1) -> Tensor:
    """Hash each row's target. Added to its `x_keys`, that is the hash of the whole row."""
    return row_keys(y.cpu().reshape(len(y), y.shape[1:].numel()), seed)


def _entry_key(entry: Any) -> Tensor:
    if isinstance(entry, str):
        return torch.tensor([derive_seed(entry)])
    return x_keys(apply_to_collection(entry, Tensor, lambda part: part[None]), 1)


def _take(x: Any, rows: Any) -> Any:
    if isinstance(x, Mapping | list | tuple):
        return apply_to_collection(x, Tensor, lambda part: part[rows])
    return x[rows]


def _collate(items: list[Batch], *, collate_fn_map: Any) -> Batch:
    columns = zip(*items, strict=True)
    return Batch(
        *(None if c[0] is None else collate(c, collate_fn_map=collate_fn_map) for c in columns)
    )


default_collate_fn_map[Batch] = _collate  # so that a Dataset's items may leave fields as None
