"""The next H steps of d targets. A window's y has shape (H d,), ordered by step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from cardcp.conformal import bands
from cardcp.denoisers.paths import PathDenoiser
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.draws import Draws
from cardcp.distributions.units import Units
from cardcp.folds import Folds
from cardcp.metrics import forecast
from cardcp.metrics.coverage import Rows
from cardcp.prediction import PathPrediction, Scales
from cardcp.targets.base import Columns, Link, Metrics, Reach, Target, number_columns

WILD = 30.0  # the cap on a scaled error, in the validation loss and in the scale's loss
CHARTS, CHART_PATHS = 4, 3  # the windows that the report plots, and the paths in each
LABEL = 64  # the bytes of a chart's title


class Forecast(Target):
    """The networks learn y in each window's own `Scales`. A missing value is NaN."""

    task = "forecast"
    continuous = True
    n_samples = 200
    main_metrics = ("wql", "prior_wql", "naive_wql", "crps", "rmse", "prior_rmse", "total_crps")
    validation_metrics = ("crps", "rmse")

    def __init__(self, names: Sequence[str], horizon: int) -> None:
        self.names, self.horizon, self.outputs = names, horizon, horizon * len(names)

    @classmethod
    def of(cls, columns: Sequence[str], classes: Any = None, units: Units | None = None) -> Self:
        return cls(columns, 1)

    def recipe(self, settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
        is_ours = settings["denoiser"]["kind"] in ("auto", "paths")
        return {"denoiser.kind": "paths", "sampler.kind": "short_ode"} if is_ours else {}

    def decode(self, y: Tensor) -> Tensor:
        return y.double()

    def decode_paths(self, y: Tensor, prior: Any) -> Tensor:
        return prior.scales.decoded(y)

    @staticmethod
    def shaped(y: Tensor) -> Tensor:
        return y.flatten(1).float()

    @staticmethod
    def loss(
        outputs: Tensor, y: Tensor, noise_weighting: float, reach: Reach, weights: Tensor | None
    ) -> Tensor:
        """The absolute error, so f is a median, and Laplace's likelihood for the log scale."""
        (f, log_scale), seen = outputs.float().chunk(2, -1), ~y.isnan()
        errors, log_scale = (f - y.nan_to_num()).abs(), log_scale.clamp(-9, 9)
        spread = log_scale + (errors.detach() / log_scale.exp()).clamp(max=WILD)
        errors = errors if weights is None else weights[..., None] * errors
        return ((errors + 0.1 * spread) * seen).sum() / seen.sum().clamp(min=1)

    @staticmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        errors = folds.average(outputs).chunk(2, -1)[0] - y
        return (errors.abs().clamp(max=WILD)[~y.isnan()].mean() + 1e-6).log()

    def link(self) -> Link:
        return ScaledLink(self)

    def mixture_denoiser(
        self, width: int, members: int, components: int, one_network: bool
    ) -> Denoiser:
        return PathDenoiser(width)

    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> PathPrediction:
        scales = prior.scales
        paths = scales.decoded(sampling.distribution(denoiser, encoding, prior.keys).draws)
        draws = Draws(scales.possible(paths))
        return replace(prior, mean=draws.mean, paths=scales.bounded(paths, 0.5), distribution=draws)

    def default_score(self, has_distribution: bool) -> str:
        return "band"

    def draws(self, prediction: PathPrediction) -> Tensor:
        return prediction.draws

    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        return forecast.by_row(prediction, y)

    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        return forecast.summary(rows)

    def covered_by_row(self, prediction: Any, region: Any, y: Tensor) -> Columns:
        return forecast.covered_by_row(prediction, region, y)

    def coverage_summary(self, rows: Rows, alpha: float) -> Metrics:
        return forecast.coverage_summary(rows, alpha)

    def plotted(self, prediction: Any, x: Any) -> Columns:
        rows = torch.linspace(0, len(x) - 1, CHARTS).round().long()
        rows = rows.unique() if len(self.names) == 1 else rows
        labels = [[*x.label(row).encode()[-LABEL:].ljust(LABEL)] for row in rows.tolist()]
        return {
            "chart_rows": rows,
            "chart_labels": torch.tensor(labels, dtype=torch.uint8),
            "chart_past": x[rows].cut().past[:, -2 * max(12, self.horizon) :].clone(),
            "chart_paths": prediction.draws[rows, :CHART_PATHS].clone(),
        }

    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        """Return a row for each step. Without a calibration, use the model's own 90% bands."""
        region = region or bands.BandScore(alpha=0.1).own_region(prediction)
        found = {"mean": prediction.mean}
        boxes = {"": region.step, "path_": region.path, "sum_": region.summaries["sum"]}
        for name, box in boxes.items():
            ends = {f"{name}lower": box.lower, f"{name}upper": box.upper}
            found |= {key: end.repeat(1, self.outputs // end.shape[1]) for key, end in ends.items()}
        levels = bands.quantiles(prediction.draws, [*quantiles]) if quantiles else ()
        return self.columns(found | dict(zip((f"q_{q:g}" for q in quantiles), levels, strict=True)))

    def columns(self, found: Mapping[str, Tensor]) -> dict[str, Any]:
        return number_columns(found, self.names)


class ScaledLink(Link):
    """Leaves f in the windows' scales, for validation. `SeriesPrior` decodes real forecasts."""

    def __init__(self, target: Forecast) -> None:
        super().__init__(target.outputs)
        self.targets = len(target.names)

    def fit(self, outputs: Tensor, y: Tensor) -> None:
        """There is nothing to fit: the denoiser learns the size of the errors."""

    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> PathPrediction:
        one = torch.ones(len(f), self.targets).double()
        scales = Scales(0 * one, one, -torch.inf * one, torch.inf * one, one == 0)
        return PathPrediction(f.cpu().double(), keys, scales=scales)
