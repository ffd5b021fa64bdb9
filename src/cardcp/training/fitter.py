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

from cardcp.errors import CardcpError, check_choice, check_count
from cardcp.files import damaged
from cardcp.progress import Progress, silent
from cardcp.training.callbacks import ReportProgress, SaveLast
from cardcp.training.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The keys under `trainer`."""

    accelerator: str = "auto"
    devices: int = 1
    num_nodes: int = 1
    precision: Any = "32-true"
    threads: int = 1

    def __post_init__(self) -> None:
        check_choice("trainer.accelerator", self.accelerator, ["auto", "cpu", "gpu"])
        precisions = ["32-true", "32", "bf16-mixed", "16-mixed"]
        check_choice("trainer.precision", str(self.precision), precisions)
        check_count("trainer.threads", self.threads)
        if (self.devices, self.num_nodes) != (1, 1):
            raise CardcpError(
                "Training runs on one device. Set trainer.devices and .num_nodes to 1."
            )
        if self.accelerator == "gpu" and not torch.cuda.is_available():
            raise CardcpError("trainer=gpu, but torch finds no CUDA device. Use trainer=cpu.")

    @property
    def device(self) -> torch.device:
        on_gpu = self.accelerator != "cpu" and torch.cuda.is_available()
        return torch.device("cuda" if on_gpu else "cpu")


@dataclass(frozen=True)
class Fitter:
    """Where stages run, and where they leave their checkpoints, curves and progress."""

    hardware: Hardware
    checkpoints: Path | None = None
    logger: Callable[[str], Logger] | None = None
    progress: Progress = silent

    def fit(self, name: str, label: str, stage: Stage[Any]) -> None:
        """Leave the stage's best weights in its network, in evaluation mode on the CPU.

        Args:
            name: Names the stage's files.
            label: Names its progress bar.
            stage: What to train.
        """
        path = self.checkpoints / name / "last.ckpt" if self.checkpoints else None
        saved = _read_checkpoint(path) if path and path.exists() else None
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
        stage.network.load_state_dict(stage.best.state_dict())
        stage.network.eval().cpu()

    def _trainer(self, name: str, stage: Stage[Any], callbacks: list[Callback]) -> Trainer:
        return Trainer(
            accelerator=self.hardware.device.type,
            devices=1,
            precision=self.hardware.precision,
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
        return torch.random.fork_rng([0] if self.hardware.device.type == "cuda" else [])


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
