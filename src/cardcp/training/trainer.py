"""Making a Trainer for each stage, and running the stage to its end from its last checkpoint."""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelSummary, ProgressBar
from lightning.pytorch.utilities.seed import isolate_rng

from cardcp.batch import Batch
from cardcp.data.loaders import Epochs
from cardcp.errors import CardcpError, check_choice
from cardcp.files import damaged
from cardcp.folds import Folds
from cardcp.progress import Progress, silent
from cardcp.training.callbacks import ReportProgress, SaveLast, StartEpoch
from cardcp.training.hardware import Hardware
from cardcp.training.plugins import placement
from cardcp.training.stage import Stage
from cardcp.words import STAGES

if TYPE_CHECKING:
    from cardcp.data.base import Data

CHECKS = 25  # times that a stage validates and logs, unless early stopping needs every epoch
BANNERS = (  # Lightning's loggers that announce devices and give tips
    *(f"lightning.{part}.utilities.rank_zero" for part in ("pytorch", "fabric")),
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
    "lightning_utilities.core.rank_zero",
)


def trainer_maker(
    hardware: Hardware,
    arguments: Callable[[], Mapping[str, Any]] = dict,
    checkpoints: Path | None = None,
    progress: Progress = silent,
) -> Callable[..., Trainer]:
    """Return `make_trainer(stage, **defaults)`. A used Trainer trains nothing, so each is new.

    Args:
        arguments: Returns the user's arguments of `Trainer`, which override the stage's defaults.
            Under `cls` it may give a subclass.
        checkpoints: The folder in which each stage keeps its last one.
    """

    def make_trainer(stage: str = "prior", network: str = "ours", **defaults: Any) -> Trainer:
        given, placed = dict(arguments()), placement(hardware, unused=network == "own")
        cls = given.pop("cls", Trainer)
        for key in given if cls is Trainer else ():
            check_choice("An argument of trainer", key, list(signature(Trainer).parameters))
        validates = defaults.get("limit_val_batches") != 0
        epochs = given.get("max_epochs") or defaults.get("max_epochs") or 1
        callbacks = [
            *placed.pop("callbacks", ()),
            ReportProgress(progress, stage.capitalize()),
            *_listed(defaults.pop("callbacks", None)),
            *_for_stage(_listed(given.pop("callbacks", None)), stage, validates),
        ]
        if checkpoints and given.get("enable_checkpointing", True):
            callbacks.append(SaveLast(checkpoints / stage / "last.ckpt"))

        def has(kind: type) -> bool:
            return any(isinstance(callback, kind) for callback in callbacks)

        ours = placed | {
            "plugins": [*placed["plugins"], *_listed(given.pop("plugins", None))],
            "callbacks": callbacks,
            "use_distributed_sampler": False,
            "precision": hardware.precision_for(network == "images"),
            "check_val_every_n_epoch": 1 if has(EarlyStopping) else max(1, epochs // CHECKS),
            "logger": False,
            # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt that it found here.
            "default_root_dir": (checkpoints or Path("lightning_logs")) / stage,
            "enable_autolog_hparams": False,  # the stages' would clash
            "enable_checkpointing": has(Checkpoint),
            "enable_progress_bar": has(ProgressBar),
            "enable_model_summary": has(ModelSummary),
        }
        try:
            with _quiet():
                return cls(**ours | defaults | given)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise CardcpError(f"Lightning refused the trainer's arguments: {error}") from error

    return make_trainer


def fit_stage(
    module: Stage[Any],
    loaders: tuple[Epochs, Iterable[Batch]],
    folds: Folds,
    epochs: int,
    data: "Data",
    make_trainer: Callable[..., Trainer],
    network: str = "ours",
) -> None:
    """Leave the best weights in the module's network, in evaluation mode on the CPU.

    Args:
        network: `images` trains in mixed precision on a GPU. A user's `own` may leave parameters
            unused, as a pretrained encoder does with its pooler.
    """
    train, validation = loaders
    module.folds, validates = folds, sized_len(validation) != 0 and bool(folds.held_out.any())
    data.trainer = trainer = make_trainer(
        module.stage,
        network,
        max_epochs=epochs,
        callbacks=[StartEpoch()],
        num_sanity_val_steps=-1,
        limit_val_batches=1.0 if validates else 0,
        **{"check_val_every_n_epoch": 1} if module.optimization.patience else {},
    )
    path = next((c.path for c in trainer.checkpoint_callbacks if isinstance(c, SaveLast)), None)
    saved = _read_checkpoint(path) if path and data.job_ranks.first(path.exists) else None
    if saved and saved["finished"]:
        module.load_state_dict(saved["state_dict"])
    else:
        with isolate_rng(include_cuda=data.job_device.type == "cuda"), _quiet():
            resumed = path if saved else None
            trainer.fit(module.train(), train, validation, ckpt_path=resumed, weights_only=True)
    # Each rank has batch-norm statistics of its own. The first's are the model's.
    module.network.cpu().eval().load_state_dict(data.job_ranks.first(module.best.cpu().state_dict))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _for_stage(callbacks: list[Any], stage: str, validates: bool) -> list[Callback]:
    """Leave out those that monitor a metric which this stage lacks. Early stopping starts anew."""
    kept = []
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise CardcpError(f"{callback!r} is no Lightning Callback. Give it a _target_ that is.")
        owner, _, metric = str(getattr(callback, "monitor", None)).rpartition("/")
        if (owner in STAGES and owner != stage) or (metric == "validation_loss" and not validates):
            continue
        if isinstance(callback, EarlyStopping):
            worst = math.inf if callback.mode == "min" else -math.inf
            callback.wait_count, callback.best_score = 0, torch.tensor(worst)
        kept.append(callback)
    return kept


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise damaged(path, "it is no checkpoint") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's tips and banners, but not what a profiler or a callback has to say."""
    loggers = [logging.getLogger(name) for name in BANNERS]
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
