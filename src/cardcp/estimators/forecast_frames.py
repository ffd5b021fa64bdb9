"""A forecaster's results as frames, with ids and times in the types that the history has."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp.conformal.regions import Boxes
from cardcp.data.series.reading import columns_of
from cardcp.data.series.windows import Windows
from cardcp.metrics.forecast import held, naive_reach

Columns = Mapping[str, Any]


def ends(windows: Windows, batches: Iterable[tuple[Tensor, Boxes]]) -> dict[str, Any]:
    """Return the columns `mean`, `lower` and `upper`, from each batch's means and intervals."""
    found = zip(*((mean, box.lower, box.upper) for mean, box in batches), strict=True)
    named = zip(("mean", "lower", "upper"), map(torch.cat, found), strict=True)
    return windows.layout.target.columns(dict(named))


def by_series(windows: Windows, history: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    ids = _names(windows, history).iloc[windows.series.numpy()]
    return _beside(ids.reset_index(drop=True), columns)


def by_step(windows: Windows, history: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    frame, time = windows.steps(_names(windows, history)), windows.layout.roles.time
    given, ours = columns_of(history, [time])[time].dtype, frame[time].dtype
    is_alike = given.kind == ours.kind == "M" and hasattr(given, "tz") == hasattr(ours, "tz")
    return _beside(frame.astype({time: given}) if is_alike else frame, columns)


def tested(
    windows: Windows, history: pd.DataFrame, batches: Iterable[tuple[Any, Boxes]], alpha: float
) -> pd.DataFrame:
    """Return forecasts beside the truth and seasonal naive, from predictions and their bands."""
    layout, y = windows.layout, windows.targets()
    found = ((p.mean, box.lower, box.upper, p.naive, p.naive_sd) for p, box in batches)
    mean, lower, upper, naive, sd = map(torch.cat, zip(*found, strict=True))
    steps, reach = np.tile(np.arange(layout.horizon), len(windows)), naive_reach(alpha) * sd
    before = by_step(windows.at(windows.series, windows.origins - 1), history, {}).iloc[:, -1]
    own = {"mean": mean, "lower": lower, "upper": upper, "covered": held(Boxes(lower, upper), y)}
    own |= {"naive": naive, "naive_covered": held(Boxes(naive - reach, naive + reach), y)}
    columns = {"origin": before.array[np.arange(len(steps)) - steps], "step": steps + 1}
    columns |= layout.target.columns(own)
    truth = zip(layout.roles.target, y.view(len(steps), -1).T.numpy(), strict=True)
    return _beside(by_step(windows, history, {}).assign(**dict(truth)), columns)


def _names(windows: Windows, history: pd.DataFrame) -> pd.DataFrame:
    return columns_of(history, windows.layout.roles.id).iloc[windows.panel.names.index]


def _beside(frame: pd.DataFrame, columns: Columns) -> pd.DataFrame:
    """Add the columns. One of the user's that has the same name gets the prefix `input_`."""
    return frame.rename(columns={name: f"input_{name}" for name in columns}).assign(**columns)
