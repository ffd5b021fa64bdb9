"""The interval of a user's function of a path, calibrated on a history's latest origins."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.band_methods import band_thresholds
from cardcp.conformal.bands import Spread
from cardcp.conformal.regions import Boxes
from cardcp.data.series.windows import Windows
from cardcp.errors import CardcpError
from cardcp.prediction import PathPrediction


def of_function(
    function: Callable[[Any], Any],
    windows: Windows,
    drawn: Callable[[Windows], Iterable[PathPrediction]],
    alpha: float,
) -> dict[str, Any]:
    """Return each window's `mean`, `lower` and `upper`. `drawn` forecasts a batch at a time."""
    if not len(latest := windows.latest(windows.panel.ends)):
        raise CardcpError(
            "A function is calibrated on this history, which has no whole horizon after the values "
            "that trained. Pass a history that is as long as fit's, or longer."
        )
    scores, horizons, y, are_whole = [], [], latest.targets(), True
    for each in drawn(latest):
        truth, y = y.tensor_split([len(each)])
        draws, truth = each.without_gaps(truth)
        true = _applied(function, truth[:, None])[:, 0]
        scores.append(Spread.of(_applied(function, draws), alpha).scores(true))
        are_whole &= bool((true % 1 == 0).all())
        horizons.append(each.horizons)
    threshold = band_thresholds(torch.cat(scores), len(torch.cat(horizons).unique()), alpha)
    values = torch.cat([_applied(function, p.scales.by_step(p.draws)) for p in drawn(windows)])
    box = Spread.of(values, alpha).ends(threshold)
    if are_whole and (values % 1 == 0).all():
        box = Boxes(box.lower.ceil().minimum(box.upper.floor()) + 0.0, box.upper.floor() + 0.0)
    found = {"mean": values.mean(1), "lower": box.lower, "upper": box.upper}
    return {name: column[:, 0].numpy() for name, column in found.items()}


def _applied(function: Callable[[Any], Any], paths: Tensor) -> Tensor:
    """From (n, N, H, d) to (n, N, 1)."""
    arrays = paths.squeeze(-1).flatten(0, 1).numpy().copy()
    values = np.array([function(path) for path in arrays], np.float64)
    if values.size != len(arrays) or not np.isfinite(values).all():
        raise CardcpError("of must return one finite number for each path. Correct it.")
    return torch.from_numpy(values).view(len(paths), -1, 1)
