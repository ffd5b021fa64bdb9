"""A model and its calibration, from fitting to regions: for the commands and for Python alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from cardcp import files
from cardcp.conformal.base import Labelled, Method
from cardcp.conformal.cv_plus import CVPlus
from cardcp.conformal.marginals import Marginals
from cardcp.conformal.methods import Naive, SplitCP
from cardcp.conformal.number_scores import Quantile
from cardcp.conformal.online import Online
from cardcp.conformal.predictive import calibrated_cdf, own_cdf, pit_values
from cardcp.conformal.support import is_possible, restricted
from cardcp.data.context_columns import ContextColumns
from cardcp.data.rows import Rows
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError, warn
from cardcp.models.base import Model
from cardcp.prediction import Prediction, RowContext, joined
from cardcp.progress import Advance, silent
from cardcp.randomness import derive_seed
from cardcp.runs import storage
from cardcp.runs.calibrators import as_scored, chosen_calibration, load_calibrator, save_calibrator
from cardcp.runs.registry import Registry
from cardcp.runs.settings import SAMPLING, Settings
from cardcp.targets import Target
from cardcp.training.fitter import Fitter

if TYPE_CHECKING:
    from cardcp.data.base import Data

MOST_ROWS = 1024  # of a chunk
MOST_DRAWN = 2**20  # numbers, over all the rows of a chunk
NO_CONTEXT = RowContext()


@dataclass(frozen=True)
class Pipeline:
    """rows → `predictions` → `regions`.

    Attributes:
        settings: Those of `model.json`, with the sampler that any calibration was made with.
        calibration: The description of the calibrated `method`.
        folds: The further models of CV+.
        wants_mean: See `Sampling`.
    """

    model: Model
    settings: Settings
    registry: Registry
    method: Method | None = None
    calibration: Settings | None = None
    folds: tuple[Model, ...] = ()
    wants_mean: bool = True

    @classmethod
    def new(cls, settings: Settings, data: "Data", registry: Registry) -> Self:
        """Return an untrained one, which checks its keys."""
        sampling_of(settings, registry)
        model = storage.new_model(settings, data.preprocessing, registry)
        if data.weights is not None:
            model.check_weights()
        return cls(model, settings, registry)

    @classmethod
    def open(cls, run: Path, calibration: str | None, registry: Registry) -> Self:
        """Open a run, or what `save` wrote. Only `model/` and `calibration/` are read."""
        if not ((run := files.standing(run)) / "model").is_dir():
            raise CardcpError(f"There is no trained model in {run}. Name a trained run's folder.")
        chosen = chosen_calibration(run, calibration)
        model = storage.load_model(run / "model", registry)
        self = cls(model, storage.read_description(run / "model"), registry)
        return self if chosen is None else self.with_calibration(chosen)

    def with_calibration(self, folder: Path) -> Self:
        """Return the pipeline with what `save_calibration` wrote."""
        method, description = load_calibrator(folder, self.registry)
        whole = files.standing(folder)
        count = method.folds if isinstance(method, CVPlus) else 0
        folds = [storage.load_model(whole / f"fold{k}", self.registry) for k in range(count)]
        return replace(self.calibrated(method, description), folds=(*folds,))

    def save_calibration(self, folder: Path) -> None:
        assert self.method and self.calibration
        save_calibrator(folder, self.method, self.calibration)
        for k, model in enumerate(self.folds):
            storage.save_model(folder / f"fold{k}", model, self.settings)

    @property
    def columns(self) -> ContextColumns:
        return ContextColumns(**(self.calibration or {}).get("columns", {}))

    @property
    def target(self) -> Target:
        return self.model.preprocessing.target

    @cached_property
    def sampling(self) -> Sampling:
        return replace(sampling_of(self.settings, self.registry), wants_mean=self.wants_mean)

    @cached_property
    def for_regions(self) -> Self:
        """For a caller that reads only the regions. CP of quantiles does not need the mean."""
        plain = type(self.method) is SplitCP and type(self.method.score) is Quantile
        return replace(self, wants_mean=not plain)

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

    def calibrate(
        self, rows: Rows, fitter: Fitter, context: RowContext = NO_CONTEXT, shift: Any = None
    ) -> Self:
        """Fit `method` to rows that the model has never seen, to cover those of any `shift`."""
        method, known = self.method, self.model.preprocessing
        assert method
        prediction = replace(self._joined(rows.x, fitter, "Calibration"), **vars(context))

        def calibrated() -> Method:
            inputs = None if shift is None else known.encode_x(rows.x)
            if inputs is not None:
                method.estimate_shift(inputs, known.encode_x(shift))
            method.calibrate(replace(prediction, inputs=inputs), rows.y)
            if known.features and context.weights is None:
                method.input_marginals = vars(Marginals.of(rows.x if shift is None else shift))
            return method

        found = replace(self, method=fitter.ranks.first(calibrated))
        alike = shift is None and context.weights is None and not isinstance(method, Naive | Online)
        return found._for_numbers([(prediction, rows.y)], alike)

    def cross_calibrate(self, folds: Iterable[tuple["Data", Rows]], fitter: Fitter) -> Self:
        """Train a model on each fold's data, and fit CV+ to the rows that they held out."""
        assert isinstance(self.method, CVPlus)
        models, held_out, inputs = [], [], []
        for data, rows in folds:
            fold = self.new(self.settings, data, self.registry)
            fold.model.fit(data, replace(fitter, checkpoints=None, caches=()))
            models.append(fold.model)
            held_out.append((fold._joined(rows.x, fitter, "Calibration"), rows.y))
            inputs.append(rows.x)
        self.method.calibrate_folds(held_out)
        self.method.input_marginals = vars(Marginals.of(torch.cat(inputs)))
        return replace(self, folds=(*models,))._for_numbers(held_out, alike=True)

    def update(self, rows: Rows, fitter: Fitter, batch: str | None = None) -> None:
        """Move an online `method` forward, in place. It then follows any inputs."""
        assert self.method
        self.method.update(self._joined(rows.x, fitter, "Update"), rows.y, batch)
        self.method.input_marginals = {}
        self._restrict_only_if_possible(rows.y)

    def calibrated(self, method: Method, description: Settings) -> Self:
        """Return the pipeline with this method in place of any other."""
        settings = self.settings | {key: description[key] for key in SAMPLING}
        return type(self)(self.model, settings, self.registry, method, description)

    def context(self, frame: Any) -> RowContext:
        """Read the segments and weights of a frame's rows, if the calibration has any."""
        segments = [*self.method.segments] if self.method else []
        return self.columns.read(frame, self.model.preprocessing, segments)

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

    def regions(
        self, x: Any, fitter: Fitter, context: RowContext = NO_CONTEXT, label: str = "Prediction"
    ) -> Iterator[tuple[slice, Any, Any]]:
        """Like `predictions`, with the calibrated sets or intervals, or None if there are none."""
        method, quiet = self.method, replace(fitter, progress=silent)
        folds = [replace(self, model=model).predictions(x, quiet) for model in self.folds]
        for place, prediction in self.predictions(x, fitter, label):
            if method is None or self.calibration is None:
                yield place, prediction, None
                continue
            if isinstance(method, CVPlus):
                region = method.predict_folds([next(each)[1] for each in folds])
            else:
                own = {key: each[place] for key, each in vars(context).items() if each is not None}
                if method.shift_state:
                    own["inputs"] = self.model.preprocessing.encode_x(x[place])
                given = as_scored(prediction, self.calibration)
                region = method.predict(replace(given, **own) if own else given)
                if "segments" in own:  # for `cdf`
                    prediction = replace(prediction, segments=own["segments"])
            if self.target.continuous:
                inferred = self.calibration.get("restricted", False)
                region = restricted(region, self.model.preprocessing.units, inferred)
            yield place, prediction, region

    def check_cdf(self, asked: str) -> None:
        """Refuse a model that has none, and warn if a calibration does not cover it."""
        if not self._one_number:
            raise CardcpError(f"{asked} is for a regression with one target. Leave it out.")
        if self._pit is None and not self.model.gives_distribution:
            raise CardcpError(
                f"This model predicts only points, so {asked} needs calibration rows. Calibrate "
                "with method=cp, or use model=card."
            )
        if self._pit is None and self.method:
            warn(
                f"This calibration does not cover {asked}, which is the model's own. To calibrate "
                "it, calibrate again with method=cp, ncp or cv_plus, and no weights or shift."
            )

    def cdf(self, prediction: Any, y: torch.Tensor) -> torch.Tensor:
        """Return P(Y ≤ y) for `y` of shape (n, 1), as shape (n,), by any segments of the rows."""
        own = own_cdf(prediction, y)
        if self.method is None or self._pit is None:
            return own
        if not self.cdf_is_by_segment:
            return calibrated_cdf(own, self._pit)
        parts = self._pit.split(self.method.pit["counts"].tolist())
        known = dict(zip(self.method.segments, parts, strict=True))
        for name, rows in prediction.segments.members().items():
            pit = known[name] if name in known else self._pit.sort().values
            own[rows] = calibrated_cdf(own[rows], pit)
        return own

    @property
    def cdf_is_by_segment(self) -> bool:
        return self.method is not None and "counts" in self.method.pit

    @property
    def _pit(self) -> torch.Tensor | None:
        return self.method.pit.get("values") if self.method else None

    @property
    def _one_number(self) -> bool:
        return self.target.continuous and self.target.outputs == 1

    def _for_numbers(self, parts: Sequence[Labelled], alike: bool) -> Self:
        """Calibrate `cdf` if new rows are `alike`, and keep regions to what y can be."""
        if not self.target.continuous:
            return self
        assert self.method and self.calibration
        seed = derive_seed(self.settings["seed"], "pit")
        self.method.pit = pit_values(parts, seed) if alike and self._one_number else {}
        found = replace(self, calibration=self.calibration | {"restricted": True})
        found._restrict_only_if_possible(torch.cat([y for _, y in parts]))
        return found

    def _restrict_only_if_possible(self, y: torch.Tensor) -> None:
        known, calibration = self.model.preprocessing, self.calibration or {}
        if calibration.get("restricted") and not is_possible(y, known.units):
            calibration["restricted"] = False
            if known.discrete:
                warn(
                    "Unlike the training targets, some of these are not whole or lie beyond a "
                    "bound, so intervals are not rounded. If that is usual, train with "
                    "data.discrete=false."
                )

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


def sampling_of(settings: Settings, registry: Registry) -> Sampling:
    return Sampling(registry.build(settings, "sampler"), settings["n_samples"])
