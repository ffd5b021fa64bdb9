"""What every estimator of a CARD model shares: training without a run folder, and a device."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from torch import Tensor

from cardcp.errors import check_choice, check_count
from cardcp.estimators.arguments import seed_of
from cardcp.estimators.conformal import plain_number
from cardcp.progress import Advance, Progress, ignore, silent
from cardcp.randomness import derive_seed
from cardcp.runs.predictor import Predictor
from cardcp.runs.registry import Registry
from cardcp.runs.settings import Settings
from cardcp.training.hardware import LARGE_TABLE, Hardware, available_cores, threads

if TYPE_CHECKING:
    from cardcp.data.base import Data

Array = NDArray[Any]


class Trainable(BaseEstimator):  # type: ignore[misc]
    """The base class of the CARD estimators. A subclass sets these arguments and `predictor_`."""

    trainer: Mapping[str, Any] | None
    device: str
    verbose: bool

    @property
    def predictor_(self) -> Predictor:
        raise NotImplementedError

    @property
    def fitted_(self) -> dict[str, Any]:
        """What calibration found, such as `segments`, `effective_rows` or `running_coverage`."""
        return self.predictor_.method.fitted() if self.predictor_.method else {}

    @property
    def calibration_(self) -> str | None:
        """The name of the calibration that `load` opened, until another is made."""
        return self.predictor_.calibration.get("name")

    @property
    def validation_metrics_(self) -> dict[str, Any]:
        """Metrics of held-out training rows, and whether the learned denoiser was kept."""
        return dict(self.predictor_.model.validation_metrics)

    def _trained(
        self, asked: Settings, registry: Registry, classes: Any = None
    ) -> tuple[Predictor, "Data"]:
        """Train as a command does."""
        from cardcp.runs import fitting, resolution

        hardware = self._hardware
        with threads(hardware.threads_for(0)):
            asked, data = resolution.load_data(asked, [], registry, self._progress, hardware)
        if classes:
            data.preprocessing = replace(data.preprocessing, classes=classes)
        settings = resolution.for_training(asked, data, registry)
        predictor = fitting.untrained(settings, data, registry)
        with threads(hardware.threads_for(data.training_numbers)):
            fitting.fit(predictor, data, self._make_trainer())
        data.teardown("fit")
        return predictor.replaced(progress=silent), data

    def _drawing(self, n_samples: Any, random_state: Any) -> Predictor:
        """Return the predictor that draws independently for every row, equal rows too."""
        count = check_count("n_samples", plain_number(n_samples))
        seed = None if random_state is None else derive_seed(seed_of(random_state), "sample")
        predictor = self.predictor_.place(self._hardware.device)
        sampling = replace(predictor.sampling, n_samples=max(2, count))
        return predictor.replaced(model=predictor.model.independent(seed), sampling=sampling)

    @property
    def _hardware(self) -> Hardware:
        check_choice("device", self.device, ["auto", "cpu", "gpu"])
        cores = min(available_cores(), torch.get_num_threads())
        return Hardware(accelerator=self.device, cores=cores, workers=0)

    @property
    def _progress(self) -> Progress:
        return _announced if self.verbose else silent

    def _make_trainer(self) -> Any:
        from cardcp.training.trainer import trainer_maker

        return trainer_maker(self._hardware, dict(self.trainer or {}).copy, None, self._progress)

    @contextmanager
    def _working(self, predictor: Predictor, numbers: int = 0) -> Iterator[Predictor]:
        """Yield the predictor on its device. A table of few `numbers` gets only one thread."""
        hardware = self._hardware
        size = numbers if predictor.model.preprocessing.features else LARGE_TABLE
        with threads(hardware.threads_for(size)):
            predictor.place(hardware.device)
            yield predictor.replaced(progress=_announced) if self.verbose else predictor


def joined(parts: Iterable[Tensor]) -> Array:
    return torch.cat(list(parts)).numpy()


@contextmanager
def _announced(label: str, total: int | None) -> Iterator[Advance]:
    print(f"{label}…", file=sys.stderr)
    yield ignore
