"""What a model needs to train and to predict. Only training imports Lightning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cardcp.data.batches import Batches
from cardcp.progress import Progress, silent
from cardcp.ranks import Ranks
from cardcp.training.hardware import Hardware


@dataclass(frozen=True)
class Fitter:
    """Where work runs, and where it leaves its checkpoints and progress.

    Attributes:
        trainer: Returns the user's arguments of `Trainer`. It is called once for each stage.
            Under `cls` it may give a subclass.
        caches: Folders in which to look for a backbone's features. New ones go into the first.
    """

    hardware: Hardware
    checkpoints: Path | None = None
    trainer: Callable[[], Mapping[str, Any]] = dict
    progress: Progress = silent
    caches: tuple[Path, ...] = ()

    @property
    def ranks(self) -> Ranks:
        return self.hardware.ranks

    def fit(self, label: str, module: Any, batches: Batches, epochs: int) -> None:
        """Leave the best weights in a `Stage`'s network, in evaluation mode on the CPU.

        Args:
            label: Names its progress bar. Its files are named by its `stage`.
        """
        from cardcp.training.trainer import fit

        fit(self, label, module, batches, epochs)
