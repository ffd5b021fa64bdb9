"""Calling a user's `LightningDataModule` as a Trainer would."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from cardcp.data.base import Data
from cardcp.data.loaders import ALONE
from cardcp.data.sources import seeded
from cardcp.errors import CardcpError
from cardcp.randomness import derive_seed
from cardcp.ranks import Ranks


def has_loader(datamodule: LightningDataModule, name: str) -> bool:
    return is_overridden(f"{name}_dataloader", datamodule)


def stages_of(datamodule: LightningDataModule) -> list[str]:
    return ["fit", "test"] if has_loader(datamodule, "test") else ["fit"]


def set_up(datamodule: LightningDataModule, ranks: Ranks = ALONE) -> None:
    """Call `prepare_data` and `setup` with fixed seeds, so that a random split never changes."""
    prepares = not (ranks.local if datamodule.prepare_data_per_node else ranks.rank)
    with seeded(derive_seed("prepare_data")):
        ranks.each(lambda: datamodule.prepare_data() if prepares else None)
    with seeded(derive_seed("setup")):
        for stage in stages_of(datamodule):
            datamodule.setup(stage)


def hooks_of(datamodule: LightningDataModule, device: torch.device) -> Callable[[Any], Any]:
    """Return the function that takes a batch through the datamodule's batch transfer hooks."""

    def hooks(batch: Any) -> Any:
        batch = datamodule.on_before_batch_transfer(batch, 0)
        batch = datamodule.transfer_batch_to_device(batch, device, 0)
        return datamodule.on_after_batch_transfer(batch, 0)

    return hooks


def loader_for(
    datamodule: LightningDataModule, use: str, device: torch.device
) -> tuple[Any, Callable[[Any], Any]]:
    """Return the loader named by `use`, and its hooks. `predict` falls back on `test`."""
    use = "test" if use == "predict" and not has_loader(datamodule, use) else use
    if isinstance(datamodule, Data) or not has_loader(datamodule, use):
        raise CardcpError(
            f"{type(datamodule).__name__} has no {use}_dataloader of its own. Pass the rows, or a "
            "DataLoader of them."
        )
    if datamodule.trainer is None:
        datamodule.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    set_up(datamodule)
    if use == "predict":
        datamodule.setup(use)
    return getattr(datamodule, f"{use}_dataloader")(), hooks_of(datamodule, device)
