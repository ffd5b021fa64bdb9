"""What Lightning is told, not left to decide: who the ranks are, and how to save."""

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


def placement(hardware: Hardware) -> dict[str, Any]:
    """Return the arguments that put a Trainer on this process's device, among its ranks."""
    device, ranks = hardware.device, hardware.ranks
    ddp = DDPStrategy(process_group=ranks.gradients, broadcast_buffers=False)
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "num_nodes": ranks.size,
        "strategy": ddp if ranks.size > 1 else "auto",
        "plugins": [GivenRanks(ranks), AtomicCheckpoints()],
        "callbacks": [NoSignalHandlers()] if ranks.size > 1 else [],
    }


class NoSignalHandlers(Callback):
    """Lightning's SIGTERM handler starts a broadcast that the other ranks may never join."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class GivenRanks(LightningEnvironment):
    """The ranks exist already, each as a node of one device.

    So Lightning starts no process, and does not act on SLURM's variables or signals.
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
        """The environment's variables are not ours to remove."""


class AtomicCheckpoints(TorchCheckpointIO):
    """A full disk raises its own OSError, and leaves the last checkpoint whole."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        with atomic(Path(path)) as scratch:
            scratch.write_bytes(content.getbuffer())
