"""The outputs of someone else's model, as a `Prediction`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.base import Method
from cardcp.conformal.limits import check_size
from cardcp.conformal.number_scores import Quantile
from cardcp.data.arrays import as_matrix
from cardcp.errors import CardcpError
from cardcp.prediction import ClassPrediction, NumberPrediction
from cardcp.randomness import row_keys

LARGEST_NUMBER = 1e300  # residuals are only added, never squared


def of_logits(method: Method, logits: Tensor) -> ClassPrediction:
    return ClassPrediction(logits, row_keys(logits, method.seed))


def of_numbers(method: Method, values: Tensor) -> NumberPrediction:
    """Wrap points, (n, d), or pairs of quantiles, (n, 2, d), which are swapped if they cross."""
    if values.ndim == 2:
        return NumberPrediction(values, row_keys(values, method.seed))
    ends = torch.stack([values.amin(1), values.amax(1)], 1)
    return NumberPrediction(ends.mean(1), row_keys(ends.flatten(1), method.seed), bounds=ends)


def read_points(method: Method, values: Any, targets: int | None = None) -> NumberPrediction:
    """Read a user's points, or for `Quantile` their pairs of quantiles."""
    if not isinstance(method.score, Quantile):
        return of_numbers(method, read_numbers("predictions", values, width=targets))
    values = values if isinstance(values, Tensor) else np.asarray(values)
    if values.ndim not in (2, 3) or values.shape[-1] != 2:
        raise CardcpError(
            f"score=quantile needs a distribution's lower and upper quantiles, but predictions has "
            f"shape {tuple(values.shape)}. Pass np.c_[low, high], or use score=residual."
        )
    values = values if values.ndim == 3 else values[:, None]
    ends = [read_numbers("predictions", values[..., k], width=targets) for k in (0, 1)]
    return of_numbers(method, torch.stack(ends, 1))


def read_numbers(
    name: str, values: Any, rows: int | None = None, width: int | None = None
) -> Tensor:
    matrix = as_matrix(name, values, rows, width).double()
    check_size(name, matrix, LARGEST_NUMBER)
    return matrix
