"""What `CARDRegressor` and `CARDClassifier` share: the commands' stages and defaults, in memory."""

import copy
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cardcp.conformal.base import Method
from cardcp.conformal.builtin import build_method, describe
from cardcp.conformal.cv_plus import NEEDS_FOLDS, CVPlus
from cardcp.data.context_columns import ContextColumns
from cardcp.data.rows import Rows
from cardcp.data.trained_on import TrainedOn
from cardcp.errors import CardcpError, check_choice, check_count, warn
from cardcp.estimators.arguments import plain_arguments, seed_of, training_settings
from cardcp.estimators.conformal import plain_number
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.inputs import (
    Inputs,
    Schema,
    as_images,
    as_tensors,
    check_lengths,
    is_torch_data,
    per_row,
)
from cardcp.models.card import Card
from cardcp.prediction import RowContext, Task
from cardcp.progress import Advance, ignore, silent
from cardcp.randomness import derive_seed
from cardcp.runs.pipeline import Pipeline
from cardcp.runs.registry import Registry
from cardcp.runs.settings import SAMPLING
from cardcp.targets import TARGETS
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import LARGE_TABLE, Hardware, available_cores, threads

Array = NDArray[Any]


class CardEstimator(BaseEstimator):  # type: ignore[misc]
    """Takes arrays, tensors, or data frames with their categories, dates and gaps as they are.

    X may also be a torch `Dataset` or `DataLoader` of (x, y), or in `fit` a `LightningDataModule`.
    y is then None.

    Args:
        random_state: With a row's own values, it decides that row's draws and its interval or set.
        model: `card`, `prior`, `card_paper`, `ensemble`, `mc_dropout`, `pbp` or `gcds`, or a
            subclass of `Model`.
        prior: f_φ's learner: `auto` for networks, `lightgbm`, `catboost`, or any scikit-learn
            estimator.
        backbone: f_φ's network: a name, or any `nn.Module` or its class.
        denoiser: `auto`, `mixture`, `mlp` or `paper`, or a `Denoiser` or its class.
        schedule: `auto`, `cosine` or `linear`, or a `Schedule` or its class.
        trainer: Any arguments of Lightning's Trainer, for both stages, such as `callbacks`.
        prior_epochs: By default they follow the number of rows, as do `diffusion_epochs`.
        categorical: Columns whose numbers are only labels. An array's are 0, 1, … or x0, x1, ….
        settings: Any other keys of the commands under those groups and `sampler`, and
            `n_samples`, as in `{"model.prior.lr": 0.01, "sampler": "ancestral"}`.
        device: `auto`, `cpu` or `gpu`.
        verbose: Whether to name each stage on standard error.
    """

    _task: ClassVar[Task]
    _fitted: Fitted

    def __init__(
        self,
        random_state: Any = 0,
        *,
        model: Any = "card",
        prior: Any = "auto",
        backbone: Any = "auto",
        denoiser: Any = "auto",
        schedule: Any = "auto",
        trainer: Mapping[str, Any] | None = None,
        prior_epochs: int | None = None,
        diffusion_epochs: int | None = None,
        categorical: Sequence[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.random_state, self.model = random_state, model
        self.backbone, self.denoiser, self.schedule = backbone, denoiser, schedule
        self.prior, self.trainer = prior, trainer
        self.prior_epochs, self.diffusion_epochs = prior_epochs, diffusion_epochs
        self.categorical, self.settings = categorical, settings
        self.device, self.verbose = device, verbose

    def calibrate(
        self,
        X: Any,
        y: Any,
        alpha: float = 0.1,
        method: Any = "cp",
        score: Any = "auto",
        *,
        by: str | int | None = None,
        weights: str | int | None = None,
        shift: Any = None,
        groups: Any = None,
        **options: Any,
    ) -> Self:
        """Learn from labelled rows that `fit` did not see. It replaces any earlier calibration.

        The method and the score are names, classes or objects. The `options` are `empty` and their
        keys, such as `k`.

        Args:
            by: A column whose every segment is covered. It need not be an input, and every later X
                must have it.
            weights: Likewise, a column of density ratios p_new(x) / p_calibration(x).
            shift: Unlabelled new rows, from which those ratios are estimated.
            groups: Each row's group, named as in `fit`. Rows of groups that trained are left out.
        """
        if method == "cv_plus":
            raise CardcpError(NEEDS_FOLDS)
        if options.get("sample_weight") is not None:
            raise CardcpError(
                "sample_weight is for fit, and calibration counts every row once. If the weights "
                "are density ratios, put them in a column of X, and name it with weights=."
            )
        (inputs, truth), schema = self._labelled(X, y), self._fitted.schema
        columns = ContextColumns(schema.column("by", by), schema.column("weights", weights))
        pipeline = self._with_method(method, score, alpha, options, columns)
        rows, context = Rows(inputs.x, truth), self._context(inputs, pipeline)
        if shift is not None and not pipeline.model.preprocessing.features:
            raise CardcpError("shift compares the columns of tables. Leave it out for images.")
        groups = None if groups is None else per_row("groups", groups, len(truth))
        seen = self._fitted.trained_on
        if len(seen.groups) and groups is None:
            warn("Without groups=, these rows are taken to be of groups that fit never saw.")
        kept = seen.for_calibration(rows, groups)
        own = {key: each[kept] for key, each in vars(context).items() if each is not None}
        rows, context = rows.take(kept), RowContext(**own)
        assert pipeline.method
        pipeline.method.grouped |= groups is not None or bool(len(seen.groups))
        new = None if shift is None else self._x(shift).x
        with self._working() as fitter:
            pipeline = pipeline.calibrate(rows, fitter, context, new)
        if pipeline.method and pipeline.method.fell_back:
            warn(f"NCP fell back to plain CP, because {pipeline.method.fell_back}.")
        self._fitted = replace(self._fitted, pipeline=pipeline)
        return self

    def fit_calibrate(
        self,
        X: Any,
        y: Any,
        alpha: float = 0.1,
        folds: int = 5,
        score: Any = "auto",
        *,
        groups: Any = None,
        **options: Any,
    ) -> Self:
        """CV+, for small tables: every row trains and calibrates. It costs `folds` more fits.

        Coverage is at least 1 - 2 alpha - √(2/n), and in practice 1 - alpha. For regression the
        `auto` score is `residual`. Any `groups` stay whole in the folds.
        """
        from cardcp.runs.cross_fitting import outer_folds

        if is_torch_data(X):
            raise CardcpError("CV+ is for tables. Pass arrays or frames, or use fit and calibrate.")
        if options.get("sample_weight") is not None:
            raise CardcpError("CV+ takes no sample_weight. Pass it to fit, and then calibrate.")
        method = CVPlus(folds=plain_number(folds))
        automatic = TARGETS[self._task].of([""], [0, 1]).default_score(has_distribution=False)
        with warnings.catch_warnings(action="ignore"):  # only to refuse before any training
            _method(method, score, alpha, options, 0, automatic).check_fits(self._task, True)
        new = copy.copy(self).fit(X, y, groups=groups)  # a failure leaves this one as it was
        inputs, truth = new._labelled(X, y)
        pipeline = new._with_method(method, score, alpha, options, ContextColumns())
        rows, known = Rows(inputs.x, truth), pipeline.model.preprocessing
        labels = per_row("groups", range(len(truth)) if groups is None else groups, len(truth))
        numbers = torch.from_numpy(labels.factorize()[0])
        parts = outer_folds(rows, numbers, method.folds, known, pipeline.settings)
        registry = training_settings(self.get_params(deep=False), "table")[1]
        with self._working(rows.x) as fitter:
            pipeline = replace(pipeline, registry=registry).cross_calibrate(parts, fitter)
        return self._keep(replace(new._fitted, pipeline=replace(pipeline, registry=Registry())))

    def update(self, X: Any, y: Any, batch: str | None = None) -> Self:
        """Move `method="online"` forward by newly labelled rows, oldest first.

        A batch whose name, `batch`, was given before is skipped. One without a name always counts.
        """
        inputs, truth = self._labelled(X, y)
        with self._working() as fitter:
            self._calibrated.update(
                Rows(inputs.x, truth), fitter, None if batch is None else str(batch)
            )
        return self

    @property
    def fitted_(self) -> dict[str, Any]:
        """What calibration found, such as `segments`, `effective_rows` or `running_coverage`."""
        return self._pipeline.method.fitted() if self._pipeline.method else {}

    @property
    def calibration_(self) -> str | None:
        """The name of the calibration that `load` opened, until another is made."""
        return (self._pipeline.calibration or {}).get("name")

    def covers(self, X: Any, y: Any) -> Array:
        """Return whether each row's calibrated set or region, of any shape, holds its y: (n,)."""
        x, truth = self._labelled(X, y)
        return joined(region.covers(truth[rows]) for rows, region in self._regions(x))

    def trajectory(self, X: Any, n_samples: int = 100, random_state: Any = None) -> Array:
        """Return y_t at each step of the reverse process, from noise to the draws of `sample`.

        The shape is (n, N, steps + 1), with a last axis of targets or classes where `sample` has.
        """
        x, pipeline = self._x(X), self._drawing(n_samples, random_state)
        if not isinstance(card := pipeline.model, Card):
            raise CardcpError('This model has no reverse process. Use model="card".')
        with self._working() as fitter:
            paths = joined(
                card.trajectory(rows, pipeline.sampling) for _, rows in pipeline.chunks(x.x, fitter)
            )
        return self._shaped(paths[:, :n_samples])

    @property
    def validation_metrics_(self) -> dict[str, Any]:
        """Metrics of held-out training rows, and whether the learned denoiser was kept."""
        return dict(self._pipeline.model.validation_metrics)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its calibration to a new folder, or over an earlier save."""
        check_is_fitted(self)
        self._fitted.save(
            Path(folder).expanduser().resolve(), plain_arguments(self.get_params(deep=False))
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    @property
    def _pipeline(self) -> Pipeline:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted.pipeline

    @property
    def _calibrated(self) -> Pipeline:
        if self._pipeline.method is None:
            raise CardcpError(
                f"This {type(self).__name__} is not calibrated. Call calibrate first, on labelled "
                "rows that it did not train on."
            )
        return self._pipeline

    def _with_method(
        self, method: Any, score: Any, alpha: Any, options: dict[str, Any], columns: ContextColumns
    ) -> Pipeline:
        """Return the pipeline with a method that has yet to see any rows."""
        pipeline = self._pipeline
        has_distribution, seed = pipeline.model.gives_distribution, pipeline.settings["seed"]
        usual = pipeline.target.default_score(has_distribution and not isinstance(method, CVPlus))
        calibrator = _method(method, score, alpha, options, seed, usual)
        calibrator.check_fits(pipeline.target.task, has_distribution)
        description = describe(calibrator) | {key: pipeline.settings[key] for key in SAMPLING}
        description |= {"alpha": calibrator.score.alpha, "empty": calibrator.score.empty}
        if type(calibrator) is CVPlus:
            description["method"]["kind"] = "cv_plus"
        return pipeline.calibrated(calibrator, description | {"columns": vars(columns)})

    def _fit(
        self, x: Any, y: Any, values: Any, classes: list[Any] | None, weights: Any, groups: Any
    ) -> Self:
        """Train on `values`, which are y as numbers, or each label's place among the classes."""
        from cardcp.estimators.training import as_table  # only training needs Lightning

        schema, frame = Schema.fit(x, y, self)
        declared = plain_arguments(self.get_params(deep=False))["categorical"]
        data = as_table(frame, schema.targets(values), weights, groups)
        data.categorical, data.x, data.y = schema.categorical(declared), x, y
        return self._train(data, schema, classes, groups)

    def _fit_torch(self, source: Any, weights: Any, groups: Any) -> Self:
        if weights is not None or groups is not None:
            raise CardcpError("sample_weight and groups are for tables. Pass arrays or frames.")
        return self._train(source)

    def _train(
        self, source: Any, schema: Schema | None = None, classes: Any = None, groups: Any = None
    ) -> Self:
        """Train as a command does, but in memory."""
        from cardcp.runs import resolution

        asked, registry = training_settings(self.get_params(deep=False), source)
        asked["data"]["task"] = self._task
        with self._working() as fitter:
            asked, data = resolution.load_data(asked, [], registry, fitter.progress)
        if classes:
            data.preprocessing = replace(data.preprocessing, classes=classes)
        settings = resolution.for_training(asked, data, registry)
        pipeline = Pipeline.new(settings, data, registry)
        with self._working(data.train_rows.x) as fitter:
            pipeline.fit(data, fitter)
        pipeline = replace(pipeline, registry=Registry())  # which no longer holds the data
        schema = schema or Schema.restored(None, data.preprocessing)
        labels = None if groups is None else per_row("groups", groups, len(source.frame))
        return self._keep(Fitted(pipeline, TrainedOn.of(data.train_rows, labels), schema))

    def _keep(self, fitted: Fitted) -> Self:
        self._fitted, self.n_features_in_ = fitted, len(fitted.schema.columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.schema.named:
            self.feature_names_in_ = np.array(fitted.schema.columns, object)
        return self

    def _x(self, given: Any) -> Inputs:
        preprocessing = self._pipeline.model.preprocessing
        if is_torch_data(given):
            given = as_tensors(given, not preprocessing.image)[0]
        if preprocessing.image:
            return Inputs(as_images(given, preprocessing.source.get("tensor_scale")), given)
        rows = self._fitted.plain_rows(given)
        rows = self._fitted.schema.x(given, preprocessing, self) if rows is None else rows
        return Inputs(preprocessing.beside(rows, given), given)

    def _labelled(self, x: Any, y: Any) -> tuple[Inputs, Tensor]:
        preprocessing = self._pipeline.model.preprocessing
        if is_torch_data(x) and y is None:
            x, y = as_tensors(x, not preprocessing.image)
        inputs, truth = self._x(x), self._fitted.schema.y(y, preprocessing)
        check_lengths(len(inputs), len(truth))
        return inputs, truth

    def _context(self, inputs: Inputs, pipeline: Pipeline) -> RowContext:
        names = [*pipeline.columns.kinds(pipeline.model.preprocessing)]
        return pipeline.context(names and self._fitted.schema.select(inputs.given, names, self))

    def _predictions(
        self, inputs: Inputs, pipeline: Pipeline | None = None
    ) -> Iterator[tuple[slice, Any]]:
        """Yield the place and the prediction of each chunk of rows."""
        with self._working(None if isinstance(inputs.x, Tensor) else inputs.x) as fitter:
            yield from (pipeline or self._pipeline).predictions(inputs.x, fitter)

    def _regions(self, inputs: Inputs) -> Iterator[tuple[slice, Any]]:
        context = self._context(inputs, pipeline := self._calibrated)
        with self._working(None if isinstance(inputs.x, Tensor) else inputs.x) as fitter:
            for rows, _, region in pipeline.for_regions.regions(inputs.x, fitter, context):
                yield rows, region

    def _drawing(self, n_samples: Any, random_state: Any) -> Pipeline:
        """Return the pipeline that draws independently for every row, equal rows too."""
        pipeline, count = self._pipeline, check_count("n_samples", plain_number(n_samples))
        seed = None if random_state is None else derive_seed(seed_of(random_state), "sample")
        settings = pipeline.settings | {"n_samples": max(2, count)}
        return replace(pipeline, model=pipeline.model.independent(seed), settings=settings)

    def _sample(self, x: Any, n_samples: int, random_state: Any) -> Array:
        pipeline = self._drawing(n_samples, random_state)
        draws = joined(pipeline.target.draws(p) for _, p in self._predictions(self._x(x), pipeline))
        return self._shaped(draws[:, :n_samples])

    def _shaped(self, values: Array) -> Array:
        """Drop the last axis, if it is that of a lone target which had none."""
        return values[..., 0] if self._fitted.schema.flat and values.shape[-1] == 1 else values

    @contextmanager
    def _working(self, x: Any = None) -> Iterator[Fitter]:
        """Leave torch's threads as they were, and use more than one only for a large `x`."""
        numbers = 0 if x is None else x.numel() if isinstance(x, Tensor) else LARGE_TABLE
        cores = min(available_cores(), torch.get_num_threads())
        check_choice("device", self.device, ["auto", "cpu", "gpu"])
        hardware = Hardware(accelerator=self.device, cores=cores, workers=0)
        with threads(hardware.threads_for(numbers)):
            trainer = dict(self.trainer or {}).copy
            yield Fitter(hardware, None, trainer, _announced if self.verbose else silent)


def _method(
    method: Any, score: Any, alpha: Any, options: Mapping[str, Any], seed: int, automatic: str
) -> Method:
    keys = {key: plain_number(value) for key, value in options.items()}
    shared = {"alpha": plain_number(alpha), "empty": keys.pop("empty", "never"), "seed": seed}
    return build_method(method, score, options=keys, automatic=automatic, **shared)


def joined(parts: Iterable[Tensor]) -> Array:
    return torch.cat(list(parts)).numpy()


@contextmanager
def _announced(label: str, total: int | None) -> Iterator[Advance]:
    print(f"{label}…", file=sys.stderr)
    yield ignore
