"""A model and its calibration, from fitting to regions: for the commands and for Python alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from cardcp.conformal.methods import Method
from cardcp.data.rows import Rows
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError
from cardcp.models.base import Model
from cardcp.prediction import Prediction, joined
from cardcp.progress import Advance
from cardcp.runs import format_1, storage
from cardcp.runs.calibrators import load_calibrator, only_calibration
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.settings import SAMPLING, Settings
from cardcp.targets import Target
from cardcp.training.fitter import Fitter

if TYPE_CHECKING:
    from cardcp.data.base import Data

MOST_ROWS = 1024  # of a chunk
MOST_DRAWN = 2**20  # numbers, over all the rows of a chunk


@dataclass(frozen=True)
class Pipeline:
    """rows → `predictions` → `region`.

    Attributes:
        settings: Those of `model.json`, with the sampler that any calibration was made with.
        calibration: The description of the calibrated `method`.
    """

    model: Model
    settings: Settings
    catalogue: Catalogue
    method: Method | None = None
    calibration: Settings | None = None

    @classmethod
    def new(cls, settings: Settings, data: "Data", catalogue: Catalogue) -> Self:
        """Return an untrained one, which checks its keys."""
        sampling_of(settings, catalogue)
        return cls(storage.new_model(settings, data.preprocessing, catalogue), settings, catalogue)

    @classmethod
    def open(cls, run: Path, calibration: str | None, catalogue: Catalogue) -> Self:
        """Open a run, or what `save` wrote. Only `model/` and `calibration/` are read."""
        if not (run / "model").is_dir():
            raise CardcpError(f"There is no trained model in {run}. Name a trained run's folder.")
        chosen = only_calibration(run, calibration)
        model = storage.load_model(run / "model", catalogue)
        self = cls(model, storage.read_description(run / "model"), catalogue)
        return self if chosen is None else self.calibrated(*load_calibrator(chosen, catalogue))

    @property
    def target(self) -> Target:
        return self.model.preprocessing.target

    @cached_property
    def sampling(self) -> Sampling:
        return sampling_of(self.settings, self.catalogue)

    def fit(self, data: "Data", fitter: Fitter) -> None:
        """Train. The rows of `data.validation`, if any, then give the validation metrics."""
        self.model.fit(data, fitter)
        self.model._placed = None
        names = (f"validation_{name}" for name in self.target.validation_metrics)
        metrics = dict.fromkeys(names) | self.model.validation_metrics
        if data.validation_rows is not None:
            x, y = data.validation_rows
            metrics |= self.target.validation(self._joined(x, fitter, "Validation"), y)
        self.model.validation_metrics = metrics

    def calibrate(self, method: Method, rows: Rows, description: Settings, fitter: Fitter) -> Self:
        """Return the pipeline with `method`, calibrated on rows that the model has never seen."""
        prediction = self._joined(rows.x, fitter, "Calibration")

        def calibrated() -> Method:
            method.calibrate(prediction, rows.y)
            return method

        return self.calibrated(fitter.ranks.first(calibrated), description)

    def calibrated(self, method: Method, description: Settings) -> Self:
        settings = self.settings | {key: description[key] for key in SAMPLING}
        return replace(self, settings=settings, method=method, calibration=description)

    def chunks(self, x: Any, fitter: Fitter) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield this rank's chunks of rows, each with its place, as the model reads them.

        Where they end depends on the rows alone, so any number of ranks gives the same results.
        A table's model runs in double precision, so that no row's result shows its chunk.
        """
        model, device = self.model, fitter.hardware.device
        if not (is_table := bool(model.preprocessing.features)):
            model.to(device).eval()
        elif model.training or model._placed != device:  # once, since it visits every layer
            model.to(device).eval().double()._placed = device
        n, rows = len(x), model.read(x, fitter)
        most = min(MOST_ROWS, MOST_DRAWN // (self.settings["n_samples"] * self.target.outputs))
        size = max(1, min(most, max(256 if is_table else 64, math.ceil(n / 64))))
        for start in fitter.ranks.mine(range(0, n, size)):
            yield slice(start, start + size), rows[start : start + size]

    def predictions(
        self, x: Any, fitter: Fitter, label: str = "Prediction"
    ) -> Iterator[tuple[slice, Any]]:
        """Yield the place and the `Prediction` of each of this rank's chunks."""
        chunks, sampling = self.chunks(x, fitter), self.sampling
        first = next(chunks, None)  # any images are read by now, under a bar of their own
        with fitter.progress(label, len(x)) as advance:
            for place, rows in chain([first], chunks) if first else ():
                counter = _Counter(advance, fitter.ranks.size)
                prediction = self.model.predict(rows, replace(sampling, advance=counter))
                counter(len(rows) - counter.done)
                yield place, prediction

    def region(self, prediction: Prediction) -> Any:
        """Return the calibrated sets or intervals, or None if there is no calibration."""
        if self.method is None or self.calibration is None:
            return None
        return self.method.predict(format_1.as_calibrated(prediction, self.calibration))

    def _joined(self, x: Any, fitter: Fitter, label: str) -> Prediction:
        """Return what calibration reads of all the rows, on every rank."""
        own = (prediction[:] for _, prediction in self.predictions(x, fitter, label))
        return joined(list(fitter.ranks.gathered(own)))


@dataclass
class _Counter:
    """A slow sampler reports rows as it goes. All ranks are taken to keep pace."""

    advance: Advance
    ranks: int
    done: int = 0

    def __call__(self, rows: int) -> None:
        self.done += rows
        self.advance(rows * self.ranks)


def sampling_of(settings: Settings, catalogue: Catalogue) -> Sampling:
    return Sampling(catalogue.build(settings, "sampler"), settings["n_samples"])
