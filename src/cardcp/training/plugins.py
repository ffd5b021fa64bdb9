"""The Trainer arguments that tell Lightning about ranks which exist already, and how to save."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from cardcp.files import atomic
from cardcp.ranks import Ranks
from cardcp.training.hardware import Hardware


def placement(hardware: Hardware, unused: bool = False) -> dict[str, Any]:
    """Return the arguments that put a Trainer on this process's device, among its ranks.

    Any DDP strategy uses the default process group, which the ranks have already joined.

    Args:
        unused: Whether some parameters may get no gradient, which costs time to find out.
    """
    device, ranks = hardware.device, hardware.ranks
    ddp = DDPStrategy(broadcast_buffers=False, find_unused_parameters=unused)
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "num_nodes": ranks.size,
        "strategy": ddp if ranks.group else "auto",
        "plugins": [GivenRanks(ranks), AtomicCheckpoints()],
        "callbacks": [NoSignalHandlers()] if ranks.size > 1 else [],
    }


class NoSignalHandlers(Callback):
    """Lightning's SIGTERM handler starts a broadcast that the other ranks may never join."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class GivenRanks(LightningEnvironment):
    """Presents each rank as a node with one device, since SLURM may show it only that GPU.

    Lightning then starts no process, and ignores SLURM's variables and its requeue signal.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank

    def teardown(self) -> None:
        """Keep WORLD_SIZE, which the base class removes, for the next job."""


class AtomicCheckpoints(TorchCheckpointIO):
    """Writes beside the checkpoint, then renames, so a kill or a full disk leaves the last whole.

    Lightning's own writes into the temporary folder, and a move from another disk is a copy.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic(Path(path)) as scratch:
            scratch.write_bytes(content.getbuffer())
