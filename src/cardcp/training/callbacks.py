"""Progress and checkpoints for a stage."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cardcp.progress import Advance
from cardcp.training.stage import Stage

SECONDS_BETWEEN_CHECKPOINTS = 10.0


class ReportProgress(Callback):
    """Advances a bar by one for each step."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.advance(trainer.global_step)

    def on_train_batch_end(self, *_: Any) -> None:
        self.advance(1)


class SaveLast(Checkpoint):
    """Saves at the end of an epoch, now and then, and when the stage is finished."""

    def __init__(self, path: Path) -> None:
        self.path, self.saved_at = path, time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Stage)
        due = pl_module.batches.ranks.first(
            lambda: time.monotonic() - self.saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        )
        if due or pl_module.finished:
            for logger in trainer.loggers:
                logger.save()
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["finished"] = pl_module.finished
