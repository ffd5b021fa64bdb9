"""From a user's dataset, loader or datamodule to checked batches. It needs no Lightning."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from cardcp.batch import Batch, flattened, has_rows, moved, parts_of
from cardcp.errors import CardcpError
from cardcp.randomness import derive_seed

BATCH_SIZE = 128  # of a dataset that comes without a loader
MOST_ROWS = 250_000  # of a stream with no length, which is then taken to be endless


def is_torch_data(x: Any) -> bool:
    return isinstance(x, Dataset | DataLoader) or hasattr(x, "train_dataloader")


def loader_of(data: Any, shuffle: bool = False) -> Iterable[Any]:
    """Return a loader as it is, or one for a dataset. A dataset may have its own `collate_fn`."""
    if isinstance(data, DataLoader):
        return data
    collate = getattr(data, "collate_fn", _collate)
    if isinstance(data, IterableDataset):
        return DataLoader(data, BATCH_SIZE, collate_fn=collate)
    if not hasattr(data, "__getitem__") or not hasattr(data, "__len__"):
        raise CardcpError(
            f"{type(data).__name__} cannot be read. Give a torch Dataset with a length, an "
            "IterableDataset, a DataLoader, a LightningDataModule or a cardcp.DataModule."
        )
    return DataLoader(data, BATCH_SIZE, shuffle, collate_fn=collate)


def batches_of(data: Any, use: str, device: torch.device) -> Iterator[Batch]:
    """Read a dataset, a loader or a datamodule for a trained model, in its own order.

    Args:
        use: Which of a datamodule's loaders: `val`, `test`, or `predict`, which needs no targets.
        device: Where a datamodule's hooks move each batch.
    """
    loader, hooks = None, None
    if hasattr(data, "train_dataloader"):
        from cardcp.data.datamodules import loader_for  # which imports Lightning

        loader, hooks = loader_for(data, use, device)
    loader, rows = loader_of(data) if loader is None else loader, 0
    may_be_endless = not hasattr(getattr(loader, "dataset", loader), "__len__")
    for batch in checked(loader, hooks, labelled=use != "predict"):
        if may_be_endless and rows >= MOST_ROWS:
            raise endless("This", "Let it end")
        rows += len(first) if hasattr(first := parts_of(batch.x)[0], "__len__") else 1
        yield batch
    if not rows:
        raise CardcpError("This data gave no rows. Give it some.")


def endless(which: str, remedy: str) -> CardcpError:
    return CardcpError(
        f"{which} data has no length, and has given {MOST_ROWS:,} rows without ending. {remedy}, "
        "or if it does end, give it a __len__."
    )


def checked(
    loader: Iterable[Any], hooks: Callable[[Any], Any] | None = None, labelled: bool = True
) -> Iterator[Batch]:
    """Yield a loader's batches. Ids and groups become numbers, and all but x go to the CPU."""
    for given in loader:
        batch = Batch.of(hooks(given) if hooks else given)
        x = apply_to_collection(batch.x, np.ndarray, torch.as_tensor)
        if not labelled:
            yield Batch(x)
            continue
        if batch.y is None:
            raise CardcpError(
                "A batch has no targets. Give pairs (x, y), or a cardcp.Batch. Several inputs go "
                "in a dict, as x."
            )
        y, weight = _numbers("y", batch.y), _numbers("weight", batch.weight)
        batch = Batch(x, y, _integer_ids(batch.id), weight, _integer_ids(batch.group))
        for name in ("id", "weight", "group"):
            if (values := getattr(batch, name)) is not None and values.shape != y.shape[:1]:
                raise CardcpError(
                    f"In a batch, {name} has shape {tuple(values.shape)} and y has shape "
                    f"{tuple(y.shape)}. Give it one value for each row."
                )
        yield batch


def as_columns(x: Any, width: int | None = None) -> Tensor:
    """Return a batch's x as the raw rows of a table, on the CPU."""
    parts = parts_of(x)
    if not isinstance(parts[0], Tensor) or not parts[0].ndim or not has_rows(x, len(parts[0])):
        raise CardcpError(
            "This model flattens x, which must be a tensor or a dict of them, with the rows on the "
            "first axis. For any other x, give a backbone of your own."
        )
    rows = flattened(moved(x, torch.device("cpu")))
    if width is not None and rows.shape[1] != width:
        raise CardcpError(
            f"Each row of this x has {rows.shape[1]:,} numbers, and the model reads {width:,}. "
            "Give x the shape that it had in training."
        )
    return rows


def _collate(items: list[Any]) -> Any:
    items = apply_to_collection(items, Image.Image, _pixels)
    try:
        return default_collate(items)
    except (TypeError, RuntimeError) as error:
        raise CardcpError(
            f"The dataset's items cannot be stacked into a batch: {error}. Give tensors of one "
            "shape, or a DataLoader with a collate_fn. For words and dates, subclass "
            "cardcp.DataModule."
        ) from error


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).movedim(2, 0)


def _numbers(name: str, values: Any) -> Any:
    if values is None:
        return None
    try:
        if isinstance(values, list | tuple) and isinstance(values[0], Tensor) and values[0].ndim:
            values = torch.stack(values, 1)  # torch collates lists into one tensor for each place
        tensor = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise CardcpError(
            f"A batch's {name} is no tensor of numbers: {error}. Give one, with classes numbered."
        ) from error
    if not tensor.ndim:
        raise CardcpError(f"A batch's {name} is a single number. Give one for each row.")
    if not tensor.isfinite().all():
        raise CardcpError(f"Some of the data's {name} is NaN or infinite. Leave out those items.")
    return tensor


def _integer_ids(values: Any) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, Tensor) and not values.is_floating_point():
        return values.cpu().long()
    listed = values.tolist() if hasattr(values, "tolist") else values
    return torch.tensor([v if isinstance(v, int) else derive_seed(str(v)) for v in listed])
