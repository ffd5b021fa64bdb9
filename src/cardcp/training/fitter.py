"""Running a stage to its end: a new, quiet Trainer each time, from the stage's last checkpoint."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from cardcp.data.images.loading import ImageBatches
from cardcp.files import damaged
from cardcp.progress import Progress, silent
from cardcp.ranks import Ranks
from cardcp.training.callbacks import ReportProgress, SaveLast
from cardcp.training.hardware import Hardware
from cardcp.training.plugins import placement
from cardcp.training.stage import Stage


@dataclass(frozen=True)
class Fitter:
    """Where work runs, and where it leaves its checkpoints, curves and progress.

    Attributes:
        caches: Folders in which to look for a backbone's features. New ones go into the first.
    """

    hardware: Hardware
    checkpoints: Path | None = None
    logger: Callable[[str], Logger] | None = None
    progress: Progress = silent
    caches: tuple[Path, ...] = ()

    @property
    def ranks(self) -> Ranks:
        return self.hardware.ranks

    def fit(self, name: str, label: str, stage: Stage[Any]) -> None:
        """Leave the stage's best weights in its network, in evaluation mode on the CPU.

        Args:
            name: Names the stage's files.
            label: Names its progress bar.
            stage: What to train.
        """
        path = self.checkpoints / name / "last.ckpt" if self.checkpoints else None
        resuming = path is not None and self.ranks.first(path.exists)
        saved = _read_checkpoint(path) if path and resuming else None
        if saved and saved["finished"]:
            stage.load_state_dict(saved["state_dict"])
        else:
            steps = stage.recipe.epochs * len(stage.batches)
            with self.progress(label, steps) as advance, _quiet(), self._own_random_state():
                callbacks: list[Callback] = [ReportProgress(advance)]
                callbacks += [SaveLast(path)] if path else []
                self._trainer(name, stage, callbacks).fit(
                    stage.train(),
                    train_dataloaders=stage.batches,
                    val_dataloaders=_Loader(stage.validation_batches),
                    ckpt_path=path if saved else None,
                    weights_only=True,
                )
        # Each rank has batch-norm statistics of its own. The first's are the model's.
        stage.network.cpu().eval().load_state_dict(self.ranks.first(stage.best.cpu().state_dict))

    def _trainer(self, name: str, stage: Stage[Any], callbacks: list[Callback]) -> Trainer:
        placed = placement(self.hardware)
        callbacks = [*placed.pop("callbacks", ()), *callbacks]
        return Trainer(
            **placed,
            use_distributed_sampler=False,
            precision=self.hardware.precision_for(isinstance(stage.batches, ImageBatches)),
            max_epochs=stage.recipe.epochs,
            check_val_every_n_epoch=stage.check_every,
            limit_val_batches=len(stage.validation_batches),
            num_sanity_val_steps=1,
            callbacks=callbacks,
            logger=self.logger(name) if self.logger else False,
            log_every_n_steps=2**31,  # a stage logs for itself
            enable_checkpointing=any(isinstance(callback, SaveLast) for callback in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def _own_random_state(self) -> Any:
        device = self.hardware.device
        return torch.random.fork_rng([device] if device.type == "cuda" else [])


class _Loader:
    """Batches in a form that Lightning takes for one loader. It takes a list for several."""

    def __init__(self, batches: list[Any]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise damaged(path, "it is no checkpoint") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's tips and banners."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
