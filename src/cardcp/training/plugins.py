"""What Lightning is told, not left to decide: who the ranks are, and how to save."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.plugins import TorchCheckpointIO

from cardcp.files import atomic
from cardcp.ranks import Ranks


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
