"""Split CP for a table that is split by time, whose threshold allows for drift.

New rows lie further from the training rows than the calibration rows do, and one calm period says
little of the next. So a second model is trained without the latest training rows, and scored on
them. Those rows and the calibration rows are cut into periods, and each period gives a threshold.
The final threshold is an upper prediction bound for the next period's, and at least their greatest.
"""

import warnings
from contextlib import suppress

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from cardcp.conformal.methods import SplitCP
from cardcp.conformal.scores import Score
from cardcp.conformal.threshold import rows_needed, threshold
from cardcp.data.columns import as_numbers
from cardcp.data.rows import Rows
from cardcp.data.tabular import DataModule
from cardcp.errors import CardcpError
from cardcp.runs.job import Job
from cardcp.runs.predictor import Predictor
from cardcp.runs.retraining import retrained

PERIODS = 2  # of the calibration rows. The second model is scored on one more
CONFIDENCE = 0.9  # that the threshold suffices for the next period
FEWEST_MISSES = 10  # that a period should have at level alpha, or its threshold is mostly noise


def allow_for_drift(job: Job, predictor: Predictor) -> None:
    """Raise the threshold of a calibrated predictor, if it is plain split CP on rows in time."""
    data, method = job.data, predictor.method
    if not isinstance(data, DataModule) or data.time is None or type(method) is not SplitCP:
        return
    score, size = method.score, len(data.calibration_rows.y)
    is_plain = not job.context_keys and not getattr(score, "_learned", None)
    if not is_plain or not data.preprocessing.features or size < rows_needed(score.alpha):
        return
    found = _thresholds(predictor, score, data.calibration_rows, PERIODS)
    if not job.source:  # another run's f_φ has seen the later rows
        with warnings.catch_warnings(action="ignore"), suppress(CardcpError):  # too few rows
            found += _at_earlier_origin(job, data, score, size * (PERIODS + 1) // PERIODS)
    bound = next_threshold(torch.stack(found))
    method.state["threshold"] = method.state["threshold"].maximum(bound)
    predictor.calibration["periods"] = len(found)


def next_threshold(thresholds: Tensor) -> Tensor:
    """Return Student's upper bound for one more period, mean + t s √(1 + 1/k), or their greatest.

    The greatest of k exchangeable periods suffices for the next with chance k / (k + 1) alone.
    """
    if (k := len(thresholds)) < 3 or not thresholds.isfinite().all():
        return thresholds.max()
    reach = float(stdtrit(k - 1, CONFIDENCE)) * (1 + 1 / k) ** 0.5
    return (thresholds.mean() + reach * thresholds.std()).maximum(thresholds.max())


def _at_earlier_origin(job: Job, data: DataModule, score: Score, span: int) -> list[Tensor]:
    """Train without the last `span` training rows, or at most half, and score on those."""
    _, frame, (train, *_) = job.table
    in_order = train[as_numbers(frame[data.time].iloc[train]).argsort(kind="stable")]
    later = in_order[-min(span, len(train) // 2) :]
    if len(later) < rows_needed(score.alpha):
        return []
    parts = [train[~np.isin(train, later)], later, later[:0]]
    earlier, rest = retrained(job, data, parts, "Earlier origin")
    return _thresholds(earlier, score, rest.calibration_rows, PERIODS + 1)


def _thresholds(predictor: Predictor, score: Score, rows: Rows, most: int) -> list[Tensor]:
    """Return the threshold of each period of some rows, which are in order of time."""
    scores = score(*predictor.joined(predictor.loader(*rows), "Calibration"))
    count = min(most, max(1, int(len(scores) * score.alpha / FEWEST_MISSES)))
    return [threshold(period, score.alpha) for period in scores.tensor_split(count)]
