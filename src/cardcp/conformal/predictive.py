"""A split conformal predictive system (Vovk, Nouretdinov, Manokhin and Gammerman 2020).

P(Y ≤ y | x) is the rank of the model's own F(y | x) among the calibration rows' F(y_i | x_i).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.base import Labelled
from cardcp.prediction import NumberPrediction


def own_cdf(prediction: NumberPrediction, y: Tensor) -> Tensor:
    """Return F(y | x) for one target, shape (n,), or a point predictor's error mapped to (0, 1)."""
    if prediction.distribution is None:
        scale = 1.0 if prediction.error_scale is None else prediction.error_scale
        return (0.5 + ((y - prediction.mean) / scale).atan() / math.pi)[:, 0]
    return prediction.distribution.cdf(y)[:, 0]


def pit_values(parts: Sequence[Labelled], seed: int) -> dict[str, Tensor]:
    """Return the rows' F(y | x) as `values`, sorted within any segments, which have `counts`.

    Where F jumps at y, it is a random point of the jump.
    """
    generator, found = torch.Generator().manual_seed(seed), []
    for prediction, y in parts:
        below = own_cdf(prediction, y.nextafter(y.new_tensor(-math.inf)))
        share = torch.rand(len(y), generator=generator, dtype=torch.float64)
        found.append(below.lerp(own_cdf(prediction, y), share))
    values, segments = torch.cat(found), parts[0][0].segments
    if segments is None:
        return {"values": values.sort().values}
    own = [values[rows].sort().values for rows in segments.members().values()]
    return {"values": torch.cat(own), "counts": torch.tensor([*map(len, own)])}


def calibrated_cdf(own: Tensor, pit: Tensor) -> Tensor:
    """Return the rank of each of the model's `own` F(y | x) among the n sorted values of `pit`.

    A value above i of them lies between i / (n + 1) and (i + 1) / (n + 1). The paper draws a random
    point in that range, and this interpolates linearly.
    """
    knots = np.concatenate([[0.0], pit.numpy(), [1.0]])
    return torch.from_numpy(np.interp(own.numpy(), knots, np.linspace(0, 1, len(knots))))
