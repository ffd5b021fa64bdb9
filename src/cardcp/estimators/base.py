"""What `CARDRegressor` and `CARDClassifier` share: the commands' stages and defaults, in memory."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cardcp.data.base import Rows
from cardcp.data.splits import FEWEST_TRAINING_ROWS
from cardcp.errors import CardcpError, check_choice, warn
from cardcp.estimators.arguments import calibration_settings, plain_arguments, training_settings
from cardcp.estimators.conformal import plain_number
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.inputs import Frame, Schema, as_images
from cardcp.prediction import Task
from cardcp.progress import Advance, ignore, silent
from cardcp.runs import passes, resolution, sharing, storage
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.deployed import Deployed
from cardcp.runs.job import calibrator_of, sampling_of
from cardcp.runs.settings import CALIBRATION, SAMPLING
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import LARGE_TABLE, Hardware, available_cores, threads


class CardEstimator(BaseEstimator):  # type: ignore[misc]
    """Takes arrays, tensors, or data frames with their categories, dates and gaps as they are.

    Args:
        random_state: With a row's own values, it decides that row's draws and its interval or set.
        model: `card`, `prior`, `card_paper`, `ensemble`, `mc_dropout`, `pbp` or `gcds`.
        prior_epochs: By default they follow the number of rows, as do `diffusion_epochs`.
        categorical: Columns whose numbers are only labels. An array's are 0, 1, … or x0, x1, ….
        settings: Any other keys of the commands under `model`, `backbone` and `sampler`, and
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
        model: str = "card",
        prior_epochs: int | None = None,
        diffusion_epochs: int | None = None,
        categorical: Sequence[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.random_state, self.model = random_state, model
        self.prior_epochs, self.diffusion_epochs = prior_epochs, diffusion_epochs
        self.categorical, self.settings = categorical, settings
        self.device, self.verbose = device, verbose

    def calibrate(
        self,
        X: Any,
        y: Any,
        alpha: float = 0.1,
        method: str = "cp",
        score: str = "auto",
        **options: Any,
    ) -> Self:
        """Learn from labelled rows that `fit` did not see. It replaces any earlier calibration.

        The `options` are `empty` and the keys of the method and the score, such as `k`.
        """
        rows, deployed = self._labelled(X, y), self._deployed
        settings = calibration_settings(deployed, alpha, method, score, options)
        calibrator = calibrator_of(settings, deployed.catalogue)
        calibrator.check_fits(self._task, deployed.model.gives_distribution)
        if known := int(sharing.known_rows(self._fitted.trained_on, rows).sum()):
            warn(f"The model trained on {known:,} of these rows, so nothing is guaranteed.")
        with self._working() as fitter:
            model = deployed.model.to(fitter.hardware.device)
            prediction = passes.for_calibration(model, rows.x, deployed.sampling, fitter)
            calibrator.calibrate(prediction, rows.y)
        if calibrator.fell_back:
            warn(f"NCP fell back to plain CP, because {calibrator.fell_back}.")
        description = {key: settings[key] for key in (*CALIBRATION, *SAMPLING)}
        self._fitted = replace(self._fitted, deployed=deployed.calibrated(calibrator, description))
        return self

    def covers(self, X: Any, y: Any) -> Any:
        """Return whether each row's calibrated set or region, of any shape, holds its y: (n,)."""
        (x, truth), region = self._labelled(X, y), self._method().predict
        parts = self._over_rows(x, lambda some, rows: region(some).covers(truth[rows]))
        return torch.cat(parts).numpy()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its calibration to a new folder, or over an earlier save."""
        check_is_fitted(self)
        self._fitted.save(Path(folder).expanduser().resolve(), plain_arguments(self.get_params()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    @property
    def _deployed(self) -> Deployed:
        return self._fitted.deployed

    def _fit(self, x: Any, y: Any, values: Any, classes: list[Any] | None) -> None:
        """Train on `values`, which are y as numbers, or each label's place among the classes."""
        schema, frame = Schema.fit(x, y, self)
        targets = schema.targets(values)
        _check_lengths(len(frame), len(targets))
        if len(frame) < FEWEST_TRAINING_ROWS:
            raise CardcpError(
                f"X has {len(frame)} sample(s), and {FEWEST_TRAINING_ROWS} are needed. Add rows."
            )
        catalogue, arguments = Catalogue(), plain_arguments(self.get_params())
        asked = training_settings(arguments, catalogue)
        data = Frame(
            frame=pd.concat([frame, targets], axis=1),
            target=list(targets),
            categorical=schema.categorical(arguments["categorical"]),
            task=self._task,
            test=0,
            calibration=0,
            scaling=asked["data"]["scaling"],
        )
        with self._working(frame.size) as fitter:
            data.setup()
            settings = resolution.for_training(asked, data, catalogue)
            sampling_of(settings, catalogue)  # checks its keys
            model = storage.new_model(
                settings, replace(data.preprocessing, classes=classes), catalogue
            )
            model.fit(data, fitter)
        deployed = Deployed(model, settings, catalogue)
        self._keep(Fitted(deployed, data.train_rows.keys(), schema))

    def _keep(self, fitted: Fitted) -> Self:
        self._fitted, self.n_features_in_ = fitted, len(fitted.schema.columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.schema.named:
            self.feature_names_in_ = np.array(fitted.schema.columns, object)
        return self

    def _x(self, x: Any) -> Any:
        check_is_fitted(self)
        preprocessing = self._deployed.model.preprocessing
        if preprocessing.image:
            return as_images(x)
        return self._fitted.schema.x(x, preprocessing, self)

    def _labelled(self, x: Any, y: Any) -> Rows:
        rows = Rows(self._x(x), self._fitted.schema.y(y, self._deployed.model.preprocessing))
        _check_lengths(len(rows.x), len(rows.y))
        return rows

    def _method(self) -> Any:
        check_is_fitted(self)
        if self._deployed.method is None:
            raise CardcpError(
                f"This {type(self).__name__} is not calibrated. Call calibrate first, on labelled "
                "rows that it did not train on."
            )
        return self._deployed.method

    def _over_rows(
        self, x: Any, use: Callable[[Any, slice], Any], n_samples: int | None = None
    ) -> list[Any]:
        with self._working(LARGE_TABLE * (not isinstance(x, Tensor))) as fitter:
            return self._deployed.over_rows(x, fitter, use, plain_number(n_samples))

    def _each(self, x: Any, use: Callable[[Any], Tensor], n_samples: int | None = None) -> Any:
        """Return what `use` makes of the rows' prediction, as an array."""
        parts = self._over_rows(self._x(x), lambda some, _: use(some), n_samples)
        return torch.cat(parts).numpy()

    @contextmanager
    def _working(self, numbers: int = 0) -> Iterator[Fitter]:
        """Leave torch's threads as they were, and never use more of them."""
        cores = min(available_cores(), torch.get_num_threads())
        check_choice("device", self.device, ["auto", "cpu", "gpu"])
        hardware = Hardware(accelerator=self.device, cores=cores, workers=0)
        with threads(hardware.threads_for(numbers)):
            yield Fitter(hardware, progress=_announced if self.verbose else silent)


def _check_lengths(x: int, y: int) -> None:
    if x != y:
        raise CardcpError(f"X has {x:,} rows, but y has {y:,}. Give one target for each row.")


@contextmanager
def _announced(label: str, total: int | None) -> Iterator[Advance]:
    print(f"{label}…", file=sys.stderr)
    yield ignore
