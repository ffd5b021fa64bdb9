"""CARD for time series. Shapes: S series, N paths, H steps, d targets."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cardcp import files
from cardcp.batch import Batch
from cardcp.conformal.band_methods import OnlineBands
from cardcp.conformal.bands import SUMMARIES, BandScore
from cardcp.conformal.builtin import build_method
from cardcp.data.columns import names
from cardcp.data.loaders import InOrder
from cardcp.data.series.layout import Layout
from cardcp.data.series.reading import Source
from cardcp.data.series.windows import Windows
from cardcp.errors import CardcpError, check_choice, check_count, warn
from cardcp.estimators import forecast_frames as frames
from cardcp.estimators.arguments import COMMAND_ONLY, plain_arguments, training_settings
from cardcp.estimators.conformal import plain_number
from cardcp.estimators.fitted import ESTIMATOR
from cardcp.estimators.path_functions import of_function
from cardcp.estimators.trainable import Array, Trainable, joined
from cardcp.outputs import saved_folder
from cardcp.prediction import PathPrediction
from cardcp.progress import silent
from cardcp.runs.folder import RunFolder
from cardcp.runs.predictor import Predictor
from cardcp.runs.settings import SAMPLING, Settings, select

DATA = ("horizon", "context", "id", "time", "target", "known")  # arguments that are keys under data
SERIES_KEYS = ("data.season", "data.calibration", "data.discrete", "data.bounds", "data.missing")
PARTS = ("backbone", "denoiser", "schedule")
FIXED = {"model": "card", "prior": "auto", "categorical": None}  # `CARDRegressor` takes these


class CARDForecaster(Trainable):
    """Draws joint paths of the next `horizon` steps, with bands calibrated on the latest origins.

    A history is a long frame, with a row for each series and time, in any order. Results keep the
    series' order of appearance. With several targets, a result's columns end in their names.

    Args:
        horizon: The number of steps to forecast.
        context: The steps of the past that a forecast reads. By default about eight seasons.
        id: The column or columns that name a row's series, or None for one series.
        time: A column of dates or whole numbers.
        target: The column to forecast, or several, which are forecast jointly.
        known: The columns of covariates whose future values are known.
        alpha: The share of misses allowed.
        method: `cp`, `online`, or `naive` for the model's own bands.
        backbone: f_φ's network: `auto`, or an `nn.Module` or its class, which may be frozen.
        settings: Other keys of the commands, such as `n_samples`, `data.season` or `method.step`.

    The other arguments are those of `CARDRegressor`.
    """

    def __init__(
        self,
        horizon: int = 48,
        context: int | None = None,
        id: Any = "unique_id",
        time: str = "ds",
        target: Any = "y",
        known: Any = (),
        alpha: float = 0.1,
        method: str = "cp",
        *,
        random_state: Any = 0,
        backbone: Any = "auto",
        denoiser: Any = "auto",
        schedule: Any = "auto",
        trainer: Mapping[str, Any] | None = None,
        prior_epochs: int | None = None,
        diffusion_epochs: int | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        verbose: bool = False,
    ) -> None:
        self.horizon, self.context, self.id, self.time = horizon, context, id, time
        self.target, self.known, self.alpha, self.method = target, known, alpha, method
        self.random_state, self.backbone, self.denoiser = random_state, backbone, denoiser
        self.schedule, self.trainer, self.settings = schedule, trainer, settings
        self.prior_epochs, self.diffusion_epochs = prior_epochs, diffusion_epochs
        self.device, self.verbose = device, verbose

    def fit(self, history: pd.DataFrame) -> Self:
        """Train on all but the latest values, and calibrate on those."""
        from cardcp.data.series.module import SeriesFrame  # only training needs Lightning

        given = dict(self.settings or {})
        of_method = [key for key in given if key.startswith("method.")]
        options = {key.removeprefix("method."): given.pop(key) for key in of_method}
        keys: dict[str, Any] = {key: plain_number(getattr(self, key)) for key in DATA}
        keys |= {key: names(keys[key]) for key in ("id", "target", "known")}
        for key in [key for key in given if key.startswith("data.")]:
            check_choice("A key of settings", key, SERIES_KEYS)
            keys[key.removeprefix("data.")] = plain_number(given.pop(key))
        source, alpha = SeriesFrame(frame=_frame(history), test=0, **keys), plain_number(self.alpha)
        # Refuse a wrong method before any training.
        build_method(self.method, "band", alpha=alpha, options=options, automatic="band")
        asked, registry = training_settings(self._arguments | {"settings": given}, source)
        asked["data"] |= {"task": "forecast", "calibration": keys.get("calibration")}
        predictor, data = self._trained(asked, registry)
        predictor = predictor.with_method(self.method, "band", alpha, options)
        if not len(data.calibration_rows.y):
            raise CardcpError("No window is left to calibrate on. Give series with later values.")
        with self._working(predictor) as predictor:
            predictor.fit_method(_batches(predictor, *data.calibration_rows))
        self._predictor = predictor.replaced(progress=silent)
        return self

    def predict(
        self, history: pd.DataFrame, future: pd.DataFrame | None = None, band: str = "step"
    ) -> pd.DataFrame:
        """Return a row for each series and step: its id and time, `mean`, `lower` and `upper`.

        Args:
            future: The id, the time and the `known` columns, for each step to forecast.
            band: `step` covers each value with chance 1 - alpha, and `path` a whole path at once.
        """
        check_choice("band", band, ["step", "path"])
        windows = self._windows(history, future).checked()
        found = ((p.mean, getattr(bands, band)) for p, bands in self._forecasts(windows))
        return frames.by_step(windows, history, frames.ends(windows, found))

    def predict_summary(
        self, history: pd.DataFrame, of: Any = "sum", future: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """Return a row for each series: its id, and a summary's `mean`, `lower` and `upper`.

        Args:
            of: `sum`, `max` or `min` of each target, or a function from one path, an array of shape
                (H,) or (H, d), to a number. A function is calibrated on the end of `history`.
        """
        windows = self._windows(history, future).checked()
        if callable(of):
            columns = of_function(of, windows, self._paths, self._score.alpha)
            return frames.by_series(windows, history, columns)
        summary = SUMMARIES[check_choice("of", of, SUMMARIES)]
        found = (
            (summary(p.scales.by_step(p.draws), 2).mean(1), bands.summaries[of])
            for p, bands in self._forecasts(windows)
        )
        return frames.by_series(windows, history, frames.ends(windows, found))

    def sample(
        self,
        history: pd.DataFrame,
        n_samples: int = 200,
        future: pd.DataFrame | None = None,
        random_state: Any = None,
    ) -> Array:
        """Return the model's own paths, (S, N, H), with a last axis for several targets."""
        windows = self._windows(history, future).checked()
        found = self._paths(windows, self._drawing(n_samples, random_state))
        return joined(p.scales.by_step(p.draws[:, :n_samples]).squeeze(-1) for p in found)

    def update(self, history: pd.DataFrame) -> Self:
        """Update the bands of `method="online"` from the windows that new values complete."""
        if not isinstance(self.predictor_.method, OnlineBands):
            raise CardcpError('Only method="online" can be updated. Fit with it.')
        every = self._windows(history)
        if not len(windows := every.arrived(every.panel.ends)):
            warn("This history has no horizon to learn from. Pass the new values with their past.")
        self._learn(windows)
        return self

    def backtest(self, history: pd.DataFrame, windows: int = 5, band: str = "step") -> pd.DataFrame:
        """Forecast each of the last `windows` horizons of the history from the values before it.

        If this forecaster has seen any of those horizons, a copy is first fitted to the earlier
        values. With `method="online"`, a copy is updated after each horizon. This forecaster is
        not changed.

        Returns:
            `predict`'s frame, with `origin` (the last time before it), `step`, the truth under the
            target's name, `covered`, and seasonal naive's `naive` and `naive_covered`.
        """
        check_choice("band", band, ["step", "path"])
        every, count = self._windows(history), check_count("windows", plain_number(windows))
        panel, horizon = every.panel, self._layout.horizon
        stops = [panel.ends - back * horizon for back in range(count, 0, -1)]
        if not len(tested := every.between(stops[0], panel.ends, horizon)):
            raise CardcpError(f"No series has more than {horizon} steps. Give a longer history.")
        own, found = self._for_backtest(tested, stops[0], history), []
        every = own._windows(history)
        for stop in stops:
            if len(some := every.between(stop, stop + horizon).in_order()):
                forecasts = ((p, getattr(bands, band)) for p, bands in own._forecasts(some))
                found.append(frames.tested(some, history, forecasts, own._score.alpha))
            own._learn(every.arrived(stop + horizon))
        return pd.concat(found, ignore_index=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its calibration to a new folder, or over an earlier save."""
        plain = plain_arguments(self._arguments) | {"random_state": self.predictor_.model.seed}
        parameters = {key: plain[key] for key in self.get_params(deep=False)}
        parameters |= {k: names(v) for k in DATA if np.ndim(v := parameters[k])}
        content = {"format_version": files.FORMAT_VERSION, "parameters": parameters}
        with saved_folder(Path(folder).expanduser().resolve(), ESTIMATOR) as scratch:
            files.write_json(scratch / ESTIMATOR, content)
            self.predictor_.write(scratch)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one ONNX file, which takes a window of each series and gives its bands."""
        self.predictor_.export(path, overwrite=overwrite)

    @classmethod
    def _restored(cls, predictor: Predictor, folder: Path, supplied: Mapping[str, Any]) -> Self:
        """Wrap a loaded predictor, with the arguments that `backtest` needs to fit it again."""
        layout: Any = predictor.model.preprocessing
        roles, asked = layout.roles, predictor.calibration
        arguments = vars(roles) | {"id": roles.id or None, "random_state": predictor.model.seed}
        arguments |= {"horizon": layout.horizon, "context": layout.context}
        arguments |= {"alpha": asked["alpha"], "method": asked["method"]["kind"]} if asked else {}
        if (path := folder / ESTIMATOR).exists():
            stored = files.check_version(path, files.read_json(path))
            arguments |= stored.get("parameters", {}) | {"device": "auto"}
        elif (run := RunFolder(folder)).started:
            arguments |= _chosen(run.read_config())
        self = cls(**arguments | {k: supplied[k] for k in PARTS if k in supplied})
        self._predictor = predictor
        return self

    @property
    def predictor_(self) -> Predictor:
        """The model and its calibration, as one `nn.Module` of windows."""
        check_is_fitted(self)
        return self._predictor

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.get_params(deep=False) | FIXED

    @property
    def _layout(self) -> Layout:
        layout = self.predictor_.model.preprocessing
        assert isinstance(layout, Layout)
        return layout

    def _windows(self, history: Any, future: Any = None) -> Windows:
        layout = self._layout
        later = None if future is None else Source(_frame(future))
        return Windows.of(layout.panel(Source(_frame(history)), later), layout)

    def _paths(
        self, windows: Windows, predictor: Predictor | None = None
    ) -> Iterator[PathPrediction]:
        with self._working(predictor or self.predictor_) as working:
            yield from (each for _, each in working.predictions(_batches(working, windows)))

    def _forecasts(self, windows: Windows) -> Iterator[tuple[PathPrediction, Any]]:
        """Yield each batch's prediction and its bands, which are the model's if uncalibrated."""
        with self._working(self.predictor_) as working:
            for _, prediction, bands in working.regions(_batches(working, windows)):
                yield prediction, bands or self._score.own_region(prediction)

    @property
    def _score(self) -> Any:
        method = self.predictor_.method
        return method.score if method else BandScore(alpha=self.alpha)

    def _for_backtest(self, tested: Windows, stop: Tensor, history: pd.DataFrame) -> Self:
        """Return a forecaster that has seen nothing from `stop` on, and that may be updated."""
        method, unseen = self.predictor_.method, self._layout.unseen_from(tested.panel, True)
        is_new = bool((tested.origins >= unseen[tested.series]).all())
        is_new &= method is None or (fresh := method.unseen(tested)) is None or bool(fresh.all())
        own = copy.copy(self)
        if not is_new:
            try:
                return own.fit(history[tested.panel.rows_before(stop)])
            except CardcpError as error:
                raise CardcpError(
                    "This forecaster has seen values of these windows, and a copy cannot be fitted "
                    f"to the values before them. Lower windows. The fit said: {error}"
                ) from error
        own._predictor = self.predictor_.replaced(method=copy.deepcopy(method))
        return own

    def _learn(self, windows: Windows) -> None:
        """Update an online calibration with those of the windows that it has not seen."""
        method = self.predictor_.method
        if isinstance(method, OnlineBands) and len(new := windows[method.unlearned(windows)]):
            with self._working(self.predictor_) as predictor:
                predictor.update(_batches(predictor, *new.rows()))


def _chosen(config: Settings) -> dict[str, Any]:
    """Return the arguments for those of a run's keys that were not chosen automatically."""
    keys = select(config, ("data", "model", *PARTS, *SAMPLING), config["automatic"])
    parts = {name: keys.pop(f"{name}.kind", "auto") for name in (*PARTS, "sampler")}
    wanted = (key for key in keys if key in SERIES_KEYS or not key.startswith("data."))
    settings = {key: keys[key] for key in wanted if not key.endswith(COMMAND_ONLY)}
    return {"settings": settings | {"sampler": parts.pop("sampler")}, **parts}


def _frame(history: Any) -> pd.DataFrame:
    if not isinstance(history, pd.DataFrame):
        raise CardcpError(
            f"This is a {type(history).__name__}. Pass a pandas DataFrame, with a row for each "
            "series and time."
        )
    return history


def _batches(predictor: Predictor, windows: Windows, y: Tensor | None = None) -> InOrder:
    rows = Batch(windows, y, torch.arange(len(windows)))
    return InOrder(rows, predictor.batch_size(len(windows)))
