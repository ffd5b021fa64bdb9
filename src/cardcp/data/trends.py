"""Whether a date's trend may be carried past the training dates.

A network can attribute to the date whatever changed during training, such as the season, and
neglect the inputs that really explain it. Later rows then all look like the last training day.
"""

from collections.abc import Container
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cardcp.data.columns import CALENDAR_CYCLE, PERIODS, Date, Number, are_near
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import warn

LONG = 2 * PERIODS[-1]  # days. Over this span a trend is not seasonal, and the last fold decides
MOST_ROWS = 2000  # for the validation
ORIGINS = (0.4, 0.6, 0.8)  # the shares of the rows, by date, that each of its folds is fitted on
LEAST_GAIN = 0.02  # over a shorter span, a trend must cut each fold's squared error by this share
MOST_EXCESS_LOSS = 0.05  # if the split is not by time, it may raise the error by this share
HIDDEN = 0.5  # the share of training rows whose trend is hidden, where it is not carried on


def validate_trends(
    preprocessing: Preprocessing, x: Tensor, y: Tensor, declared: Container[str], by_time: bool
) -> Preprocessing:
    """Set `holds=False` on each date whose trend does not help to predict later training rows.

    Hiding a trend costs accuracy within the training dates. So unless the split is `by_time`, a
    trend only has to add no clear excess loss. A number that only restates a date whose trend fails
    is left out, unless it is `declared`.
    """
    features = list(preprocessing.features)
    dates = {j: c for j, c in enumerate(features) if isinstance(c, Date) and c.kind == "date"}
    for j, date in dates.items():
        known = are_near(x[:, j]).nonzero()[:, 0]
        copies = {
            k: column
            for k, column in enumerate(features)
            if isinstance(column, Number)
            and column.name not in declared
            and _restates(x[known, k], x[known, j])
        }
        rows = known[:: len(known) // MOST_ROWS + 1]
        timeless = x[rows]
        timeless[:, list(dates)] += CALENDAR_CYCLE
        timeless[:, list(copies)] = torch.nan
        is_long = date.last - date.first >= LONG
        ratios = _error_ratios(preprocessing, timeless, y[rows], x[rows, j])[-1 if is_long else 0 :]
        limit = 1 + MOST_EXCESS_LOSS if not by_time else 1 if is_long else 1 - LEAST_GAIN
        if ratios and max(ratios) < limit:
            continue
        features[j] = replace(date, holds=False)
        for k, column in copies.items():
            features[k] = replace(column, unused="copy")
            warn(f"{column.name} only restates {date.name}, and is left out of the inputs.")
    return replace(preprocessing, features=features)


def hide_trends(preprocessing: Preprocessing, x: Tensor) -> Tensor:
    """Move some training rows past the last date, so that a model learns to do without a trend."""
    hidden = [isinstance(column, Date) and not column.holds for column in preprocessing.features]
    if not any(hidden):
        return x
    rows = torch.from_numpy(np.random.default_rng(0).random(len(x)) < HIDDEN)
    return x + CALENDAR_CYCLE * (rows[:, None] & torch.tensor(hidden))


def _restates(values: Tensor, days: Tensor) -> bool:
    """Return whether the values rise or fall with the dates without exception, and evenly."""
    if len(days) < 10:
        return False
    correlation = torch.stack([values, days]).corrcoef()[0, 1]
    if not correlation.abs() > 0.99:  # it may be NaN
        return False
    rising = (values * correlation.sign()).numpy()
    return bool((np.diff(rising[np.lexsort((rising, days.numpy()))]) >= 0).all())


def _error_ratios(preprocessing: Preprocessing, x: Tensor, y: Tensor, days: Tensor) -> list[float]:
    """Return each fold's squared error on later rows with a held trend, over that without."""
    from sklearn.linear_model import Ridge  # slow to import, and only dates need it

    if len(days.unique()) < 2:
        return []
    inputs, times = preprocessing.encode_x(x, y).double().numpy(), days.numpy()
    outcomes = preprocessing.target.y0(preprocessing.target.encode(y)).float().numpy()
    ratios = []
    for origin in np.quantile(times, ORIGINS):
        early = times <= min(origin, times[times < times.max()].max())
        trend = (times.clip(max=times[early].max()) - times.min()) / times.std()
        errors = []
        for design in (inputs, np.column_stack([inputs, trend])):
            predicted = Ridge().fit(design[early], outcomes[early]).predict(design[~early])
            errors.append(np.square(predicted.ravel() - outcomes[~early].ravel()).mean())
        ratios.append(float(errors[1] / (errors[0] or 1.0)))
    return ratios
