"""What `CARDRegressor` and `CARDClassifier` share: the commands' stages and defaults, in memory."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from cardcp.batch import Batch
from cardcp.conformal.builtin import build_method
from cardcp.conformal.cv_plus import CVPlus
from cardcp.data.context_columns import ContextColumns
from cardcp.data.items import is_torch_data
from cardcp.data.trained_on import TrainedOn
from cardcp.errors import CardcpError, warn
from cardcp.estimators.arguments import plain_arguments, training_settings
from cardcp.estimators.conformal import plain_number
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.given import Inputs, as_dataset, read_inputs
from cardcp.estimators.inputs import Schema, as_table, per_row
from cardcp.estimators.trainable import Array, Trainable, joined
from cardcp.models.card import Card
from cardcp.prediction import RowContext, Task
from cardcp.progress import silent
from cardcp.runs.predictor import Predictor
from cardcp.targets import TARGETS

NOT_A_TABLE = "CV+ is for tables. Pass arrays or frames, or use fit and calibrate."
NO_NOVELTY = (
    "This calibration cannot tell novel rows. Calibrate again, on ten rows or more. Unless x is a "
    "table, the model must also give features."
)


class CardEstimator(Trainable):
    """The base class of `CARDRegressor`, which describes the arguments, and `CARDClassifier`."""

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
        y: Any = None,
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
        """Calibrate on labelled rows that `fit` did not see, replacing any earlier calibration.

        Args:
            alpha: The share of misses allowed.
            method: A name such as `cp`, `ncp` or `online`, or a `Method` or its class.
            score: A name such as `quantile` or `raps`, or a `Score` or its class.
            by: A column of X, within each of whose values coverage is to hold. It need not be an
                input, and every later X must have it.
            weights: A column of density ratios p_new(x) / p_calibration(x). Later X must have it
                too.
            shift: Unlabelled new rows, from which those ratios are estimated.
            groups: Each row's group, named as in `fit`. Rows of groups that `fit` saw are left out.
            **options: `empty`, and the keys of the method and the score, such as `k`.
        """
        if options.get("sample_weight") is not None:
            raise CardcpError(
                "sample_weight is for fit, and calibration counts every row once. If the weights "
                "are density ratios, put them in a column of X, and name it with weights=."
            )
        inputs = self._inputs(X, y, "val")
        schema, seen = self._fitted.schema, self._fitted.trained_on
        columns = ContextColumns(schema.column("by", by), schema.column("weights", weights))
        predictor = self.predictor_.with_method(method, score, *_plain(alpha, options), columns)
        assert predictor.method
        is_table = bool(predictor.model.preprocessing.features)
        if not is_table and any(each is not None for each in (by, weights, shift)):
            raise CardcpError("by, weights and shift read a table's columns. Leave them out.")
        if len(seen.groups) and groups is None:
            warn("Without groups=, these rows are taken to be of groups that fit never saw.")
        if any(each is not None for each in (by, weights, shift, groups)):
            inputs = inputs.whole()
        inputs, context = inputs.for_calibration(seen, groups, self._context(inputs, predictor))
        predictor.method.grouped |= groups is not None or bool(len(seen.groups))
        table = inputs.x if is_table else None
        new = None if shift is None else self._inputs(shift).whole().x
        with self._working(predictor) as predictor:
            predictor.fit_method(inputs.batches(predictor), context, table, new)
        if predictor.method and predictor.method.fell_back:
            warn(f"NCP fell back to plain CP, because {predictor.method.fell_back}.")
        self._fitted = replace(self._fitted, predictor=predictor.replaced(progress=silent))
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
        """Fit and calibrate on all the rows by CV+, for small tables. It costs `folds` more fits.

        Coverage is at least 1 - 2 alpha - √(2/n), and in practice 1 - alpha. For regression the
        `auto` score is `residual`. Any `groups` stay whole in the folds.
        """
        from cardcp.runs.cross_fitting import cross_calibrate

        if is_torch_data(X):
            raise CardcpError(NOT_A_TABLE)
        if options.get("sample_weight") is not None:
            raise CardcpError("CV+ takes no sample_weight. Pass it to fit, and then calibrate.")
        method = CVPlus(folds=plain_number(folds))
        automatic = TARGETS[self._task].of([""], [0, 1]).default_score(has_distribution=False)
        alpha, options = _plain(alpha, options)
        with warnings.catch_warnings(action="ignore"):  # refuse bad arguments before any training
            built = build_method(method, score, alpha=alpha, options=options, automatic=automatic)
            built.check_fits(self._task, True)
        new = copy.copy(self).fit(X, y, groups=groups)  # a failure leaves this one as it was
        if not new.predictor_.model.preprocessing.features:
            raise CardcpError(NOT_A_TABLE)
        inputs = new._inputs(X, y, "val")
        predictor = new.predictor_.with_method(method, score, alpha, options)
        n = len(inputs.rows.y)
        labels = per_row("groups", range(n) if groups is None else groups, n)
        numbers = torch.from_numpy(labels.factorize()[0])
        registry = training_settings(self.get_params(deep=False), "table")[1]
        with self._working(predictor, inputs.x.numel()) as predictor:
            cross_calibrate(predictor, inputs.rows, numbers, registry, self._make_trainer())
        return self._set_fitted(replace(new._fitted, predictor=predictor.replaced(progress=silent)))

    def update(self, X: Any, y: Any = None, batch: str | None = None) -> Self:
        """Update a calibration of `method="online"` with newly labelled rows, oldest first.

        `batch` is an optional name for these rows. If that name was given before, they are skipped.
        """
        inputs = self._inputs(X, y, "val")
        with self._working(self._calibrated) as predictor:
            predictor.update(inputs.batches(predictor), None if batch is None else str(batch))
        return self

    @property
    def predictor_(self) -> Predictor:
        """The model and its calibration, as one `nn.Module` of tensors."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fitted.predictor

    def covers(self, X: Any, y: Any = None) -> Array:
        """Return whether each row's calibrated set or region, of any shape, holds its y: (n,)."""
        regions = self._regions(self._inputs(X, y, "test"))
        return joined(region.covers(batch.y) for batch, region in regions)

    def novelty(self, X: Any) -> pd.DataFrame:
        """Return each row's `p_value`, which is small if it is unlike the calibration rows.

        For a row that is exchangeable with them, P(p_value ≤ α) ≤ α. For a table, `column` names
        the row's most unusual input.
        """
        if (novelty := self._calibrated.novelty) is None:
            raise CardcpError(NO_NOVELTY)
        with self._working(self.predictor_) as predictor:
            batches = self._inputs(X).batches(predictor)
            if novelty.table:
                found = [novelty(batch.x) for batch in batches]
            else:
                found = [novelty(b.x, each.features) for b, each in predictor.predictions(batches)]
        p_value, column = map(torch.cat, zip(*found, strict=True))
        columns = {"p_value": p_value.numpy(), "column": novelty.names(column)}
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)

    def trajectory(self, X: Any, n_samples: int = 100, random_state: Any = None) -> Array:
        """Return y_t at each step of the reverse process, from noise to the draws of `sample`.

        The shape is (n, N, steps + 1), plus the last axis of `sample`'s result, if it has one.
        """
        inputs, drawing = self._inputs(X), self._drawing(n_samples, random_state)
        if not isinstance(card := drawing.model, Card):
            raise CardcpError('This model has no reverse process. Use model="card".')
        with self._working(drawing) as predictor:
            batches = inputs.batches(predictor)
            paths = joined(card.trajectory(batch.x, predictor.sampling) for batch in batches)
        return self._shaped(paths[:, :n_samples])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its calibration to a new folder, or over an earlier save."""
        check_is_fitted(self)
        self._fitted.save(folder, plain_arguments(self.get_params(deep=False)))

    def export(
        self, path: str | os.PathLike[str], X: Any = None, *, overwrite: bool = False
    ) -> None:
        """Write one ONNX file that gives the calibrated predictions, and needs only ONNX Runtime.

        Args:
            X: A few rows, if a backbone of your own is to read another shape than it trained on.
            overwrite: Whether to replace a file that is no earlier export.
        """
        from cardcp.runs.export import models, writing

        predictor, schema = self.predictor_, self._fitted.schema
        served = models.served(predictor, X, schema.columns, as_array=not schema.x_labels)
        writing.export(served, path, overwrite)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    @property
    def _calibrated(self) -> Predictor:
        if self.predictor_.method is None:
            raise CardcpError(
                f"This {type(self).__name__} is not calibrated. Call calibrate first, on labelled "
                "rows that it did not train on."
            )
        return self.predictor_

    def _fit(
        self, x: Any, y: Any, values: Any, classes: list[Any] | None, weights: Any, groups: Any
    ) -> Self:
        """Train on a table. `values` is y as numbers, or as each label's index in `classes`."""
        schema, frame = Schema.fit(x, y, self)
        declared = plain_arguments(self.get_params(deep=False))["categorical"]
        data = as_table(frame, schema.targets(values), weights, groups)
        data.categorical, data.x, data.y = schema.categorical(declared), x, y
        return self._train(data, schema, classes, groups)

    def _fit_torch(self, x: Any, y: Any, weights: Any, groups: Any, classes: Any = None) -> Self:
        if weights is not None or groups is not None:
            raise CardcpError(
                "sample_weight and groups are for tables. Give a dataset's items their weight and "
                "group, as a cardcp.Batch."
            )
        return self._train(as_dataset(x, y), classes=classes)

    def _train(
        self, source: Any, schema: Schema | None = None, classes: Any = None, groups: Any = None
    ) -> Self:
        asked, registry = training_settings(self.get_params(deep=False), source)
        asked["data"]["task"] = self._task
        predictor, data = self._trained(asked, registry, classes)
        schema = schema or Schema.restored(None, data.preprocessing)
        labels = None if groups is None else per_row("groups", groups, len(source.frame))
        return self._set_fitted(Fitted(predictor, TrainedOn.of(data.train_rows, labels), schema))

    def _set_fitted(self, fitted: Fitted) -> Self:
        self._fitted, self.n_features_in_ = fitted, len(fitted.schema.columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.schema.named:
            self.feature_names_in_ = np.array(fitted.schema.columns, object)
        return self

    def _inputs(self, x: Any, y: Any = None, use: str = "predict") -> Inputs:
        """Read X, and y unless `use` is `predict`. `val` or `test` picks a datamodule's loader."""
        _ = self.predictor_  # raises if this estimator is not fitted
        return read_inputs(x, y, use, self._fitted, self)

    def _context(self, inputs: Inputs, predictor: Predictor) -> RowContext:
        if not (names := [*predictor.columns.kinds(predictor.model.preprocessing)]):
            return RowContext()
        return predictor.context(self._fitted.schema.select(inputs.whole().given, names, self))

    def _predictions(
        self, inputs: Inputs, predictor: Predictor | None = None
    ) -> Iterator[tuple[Batch, Any]]:
        with self._working(predictor or self.predictor_) as predictor:
            found = predictor.watched(predictor.predictions(inputs.batches(predictor)))
            yield from (each[:2] for each in found)

    def _regions(self, inputs: Inputs) -> Iterator[tuple[Batch, Any]]:
        predictor = self._calibrated
        inputs = inputs.whole() if any(vars(predictor.columns).values()) else inputs
        context = self._context(inputs, predictor)
        with self._working(predictor.for_regions()) as predictor:
            found = predictor.regions(inputs.batches(predictor), context)
            for batch, _, region, _ in predictor.watched(found):
                yield batch, region

    def _sample(self, x: Any, n_samples: int, random_state: Any) -> Array:
        predictor = self._drawing(n_samples, random_state)
        predictions = self._predictions(self._inputs(x), predictor)
        draws = joined(predictor.target.draws(p) for _, p in predictions)
        return self._shaped(draws[:, :n_samples])

    def _shaped(self, values: Array) -> Array:
        """Drop the axis of targets, if the y of `fit` had shape (n,)."""
        return values[..., 0] if self._fitted.schema.flat and values.shape[-1] == 1 else values


def _plain(alpha: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    return plain_number(alpha), {key: plain_number(value) for key, value in options.items()}
