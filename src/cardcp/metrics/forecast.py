"""Metrics of forecasts and their bands, beside those of f_φ and of seasonal naive.

Missing values of y are left out. `by_row` and `covered_by_row` can run on any chunks of windows.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.conformal.bands import SUMMARIES, Bands, quantiles
from cardcp.conformal.regions import Boxes
from cardcp.metrics.coverage import Rows
from cardcp.metrics.regression import LEVELS, crps, gaussian_crps
from cardcp.prediction import PathPrediction
from cardcp.randomness import RowRandom

TOTALS = ("total_crps", "independent_total_crps")
MOST_SPANS, MOST_PERIODS = 8, 12  # of steps and of origins, in the tables of coverage


def by_row(prediction: PathPrediction, y: Tensor) -> dict[str, Tensor]:
    """Return each window's sums over its values, and the CRPS of each target's total."""
    draws, scales = prediction.draws, prediction.scales
    own = quantiles(draws, [*LEVELS])
    rows = {"y": y, "mean": prediction.mean, "lower": own[-2], "upper": own[-1]}
    rows |= _sums("", prediction.mean, own, crps(draws, y), y)
    for prefix, mean, sd in (
        ("prior_", prediction.prior_mean, prediction.prior_sd),
        ("naive_", prediction.naive, prediction.naive_sd),
    ):
        if mean is not None and sd is not None:
            gaussian = mean + sd * torch.special.ndtri(y.new_tensor(LEVELS))[:, None, None]
            rows |= _sums(prefix, mean, gaussian, gaussian_crps(mean, sd.clamp(min=1e-100), y), y)
    paths, truth = prediction.without_gaps(y)
    # Shuffling the draws of each step gives the total that independent steps would have.
    order = RowRandom(prediction.keys, "steps").uniform(*paths.shape[1:3]).argsort(1)
    shuffled = paths.gather(1, order[..., None].expand_as(paths))
    for name, each in zip(TOTALS, (paths, shuffled), strict=True):
        rows[name] = crps(each.sum(2), truth.sum(1))
    series = prediction.keys if prediction.series is None else prediction.series
    return rows | {"scale": scales.scale, "series": series}


def summary(rows: Mapping[str, Tensor]) -> dict[str, Any]:
    """wQL is twice the pinball loss, averaged over the deciles, summed, and divided by Σ|y|.

    The CRPS of the total is a mean over series, each in the mean scale of its windows.
    """
    y, metrics = rows["y"], dict[str, Any]()
    count, size = (~y.isnan()).sum(), y.abs().nansum()
    for prefix in (each for each in ("", "prior_", "naive_") if f"{each}pinball" in rows):
        metrics |= {
            f"{prefix}wql": (rows[f"{prefix}pinball"].sum() / size).item() if size else None,
            f"{prefix}crps": (rows[f"{prefix}crps"].sum() / count).item(),
            f"{prefix}rmse": (rows[f"{prefix}squares"].sum() / count).sqrt().item(),
            f"{prefix}picp": (rows[f"{prefix}inside"].sum() / count).item(),
        }
    series = rows["series"].unique(return_inverse=True)[1]
    scale, *sums = (
        torch.zeros_like(rows[name]).index_add(0, series, rows[name])[: series.max() + 1]
        for name in ("scale", *TOTALS)
    )
    totals = {name: (each / scale).mean().item() for name, each in zip(TOTALS, sums, strict=True)}
    return metrics | totals | {"n_test": len(y)}


def covered_by_row(prediction: PathPrediction, bands: Bands, y: Tensor) -> dict[str, Tensor]:
    """Return 1 where a band holds the truth, 0 where it does not, and NaN at a gap."""
    by_step, hits = prediction.scales.by_step, held(bands.step, y)
    assert prediction.naive is not None and prediction.naive_sd is not None
    assert prediction.periods is not None and prediction.series is not None
    rows = {"y": y, "covered": hits.nanmean(1), "size": bands.size, "time": prediction.periods}
    rows |= {"hits": by_step(hits), "path": bands.covers(y), "distinct": prediction.horizons}
    naive_errors = (y - prediction.naive).abs() / prediction.naive_sd.clamp(min=1e-100)
    rows["naive_errors"] = by_step(naive_errors)
    rows["naive_sd"] = prediction.naive_sd.mean(1)
    for name, box in bands.summaries.items():
        rows[name] = held(box, SUMMARIES[name](by_step(y), 1))
    for name, box in (("", bands.step), ("path_", bands.path)):
        rows |= {f"{name}lower": box.lower, f"{name}upper": box.upper}
    total = bands.summaries["sum"]
    return rows | {"sum_size": (total.upper - total.lower).mean(1)}


def held(box: Boxes, y: Tensor) -> Tensor:
    return ((box.lower <= y) & (y <= box.upper)).float().where(~y.isnan(), math.nan)


def naive_reach(alpha: float) -> float:
    """Return the half-width of seasonal naive's Gaussian band, in standard deviations."""
    return torch.special.ndtri(torch.tensor(1 - alpha / 2)).item()


def coverage_summary(rows: Rows, alpha: float) -> dict[str, Any]:
    """Return a calibration's metrics. `coverage` and `size` are of the band for single steps."""
    errors = rows["naive_errors"]
    naive_hits = np.where(np.isnan(errors), np.nan, errors <= naive_reach(alpha))
    metrics: dict[str, Any] = {
        "size": float(rows["size"].mean()),
        "naive_size": 2 * naive_reach(alpha) * float(rows["naive_sd"].mean()),
        "path_size": float((rows["path_upper"] - rows["path_lower"]).mean()),
        "total_size": float(rows["sum_size"].mean()),
        "infinite_share": float(np.isinf(rows["size"]).mean()),
        "n_distinct": len(np.unique(rows["distinct"])),
    }
    named = {"path": "path", "total": "sum", "max": "max", "min": "min"}
    metrics |= {f"{name}_coverage": _mean(rows[key]) for name, key in named.items()}
    for prefix, each in (("", rows["hits"]), ("naive_", naive_hits)):
        metrics[f"{prefix}coverage"] = _mean(each)
        for steps in spans(each.shape[1]):
            metrics[f"{prefix}coverage_step_{steps[0] + 1}"] = _mean(each[:, steps])
        for number, some in enumerate(periods(rows["time"]), 1):
            metrics[f"{prefix}coverage_period_{number}"] = _mean(each[some])
    return metrics


def spans(horizon: int) -> list[NDArray[np.int64]]:
    """Split the steps of a horizon into at most `MOST_SPANS` consecutive groups."""
    return np.array_split(np.arange(horizon), min(horizon, MOST_SPANS))


def periods(times: NDArray[np.float64]) -> list[NDArray[np.bool_]]:
    """Return a mask of the windows in each period, oldest first."""
    origins = np.unique(times)
    by_period = np.array_split(origins, min(len(origins), MOST_PERIODS))
    return [np.isin(times, each) for each in by_period]


def _sums(
    prefix: str, mean: Tensor, levels: Tensor, scores: Tensor, y: Tensor
) -> dict[str, Tensor]:
    errors, deciles = y - levels[:-2], y.new_tensor(LEVELS[:-2])[:, None, None]
    found = {
        "pinball": 2 * torch.maximum(deciles * errors, (deciles - 1) * errors).mean(0),
        "crps": scores,
        "squares": (y - mean).square(),
        "inside": held(Boxes(*levels[-2:]), y),
    }
    return {prefix + name: values.nansum(1) for name, values in found.items()}


def _mean(values: NDArray[Any]) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean(dtype=np.float64)) if known.size else None
