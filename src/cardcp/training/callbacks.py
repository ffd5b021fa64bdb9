"""The callbacks that every stage of a run gets."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from cardcp.progress import Progress, ignore

SECONDS_BETWEEN_CHECKPOINTS = 10.0


class ReportProgress(Callback):
    """Advances a bar by one for each step."""

    def __init__(self, progress: Progress, label: str) -> None:
        self.progress, self.label, self.advance, self.bar = progress, label, ignore, ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        total = int(steps) if 0 < steps < float("inf") else None
        self.advance = self.bar.enter_context(self.progress(self.label, total))  # type: ignore[assignment]
        self.advance(trainer.global_step)

    def on_train_batch_end(self, *_: Any) -> None:
        self.advance(1)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.bar.__exit__(type(exception), exception, exception.__traceback__)


class StartEpoch(Callback):
    """Reseeds dropout, so that resuming is exact, and has the last epoch validate."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        seed, device = pl_module.epoch_seed() + 1, pl_module.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        if trainer.current_epoch + 1 == trainer.max_epochs and trainer.check_val_every_n_epoch:
            trainer.check_val_every_n_epoch = 1


class SaveLast(Checkpoint):
    """Saves at the end of an epoch, now and then, and once more when the stage is finished.

    `ModelCheckpoint` saves by time only within an epoch, from where resuming is not exact.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.saved_at, self.finished = path, time.monotonic(), False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        due = time.monotonic() - self.saved_at >= SECONDS_BETWEEN_CHECKPOINTS
        if trainer.strategy.broadcast(due) and not getattr(pl_module, "ending", False):
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.finished = True
        self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        checkpoint["finished"] = self.finished

    def _save(self, trainer: Trainer) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.save()
        trainer.save_checkpoint(self.path, weights_only=False)
        self.saved_at = time.monotonic()
