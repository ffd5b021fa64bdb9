"""A trained model in use, with its calibration if it has one: for `predict` and for Python."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import Tensor

from cardcp.conformal.methods import Method
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError
from cardcp.models.base import Model
from cardcp.runs import passes, storage
from cardcp.runs.calibrators import load_calibrator, only_calibration
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.job import sampling_of
from cardcp.runs.settings import SAMPLING, Settings
from cardcp.training.fitter import Fitter

T = TypeVar("T")


@dataclass(frozen=True)
class Deployed:
    """A table's model runs in double precision, so that no row's result shows the batch it was in.

    Attributes:
        settings: Those of `model.json`, with the sampler that any calibration was made with.
        calibration: The description of the calibrated `method`.
    """

    model: Model
    settings: Settings
    catalogue: Catalogue
    method: Method | None = None
    calibration: Settings | None = None

    def __post_init__(self) -> None:
        if self.model.preprocessing.features:
            self.model.double()
        self.model.eval()

    @classmethod
    def open(cls, run: Path, calibration: str | None, catalogue: Catalogue) -> Self:
        """Open a run, or what `save` wrote. Only `model/` and `calibration/` are read."""
        if not (run / "model").is_dir():
            raise CardcpError(f"There is no trained model in {run}. Name a trained run's folder.")
        chosen = only_calibration(run, calibration)
        model = storage.load_model(run / "model", catalogue)
        self = cls(model, storage.read_description(run / "model"), catalogue)
        return self if chosen is None else self.calibrated(*load_calibrator(chosen, catalogue))

    def calibrated(self, method: Method, description: Settings) -> Self:
        settings = self.settings | {key: description[key] for key in SAMPLING}
        return replace(self, settings=settings, method=method, calibration=description)

    @property
    def sampling(self) -> Sampling:
        return sampling_of(self.settings, self.catalogue)

    def over_rows(
        self,
        x: Any,
        fitter: Fitter,
        use: Callable[[Any, slice], T],
        n_samples: int | None = None,
    ) -> list[T]:
        """Return what `use` makes of each piece of the rows."""
        sampling = replace(self.sampling, n_samples=n_samples or self.sampling.n_samples)
        self.model.to(fitter.hardware.device)
        return list(passes.over_rows(self.model, x, sampling, fitter, "Prediction", use))


def probabilities(logits: Tensor) -> Tensor:
    return logits.double().softmax(1)
