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
    """Return F(y | x) for one target, shape (n,). For a point, a rising function of the error."""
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
    """Above i of the n values, the system allows from i / (n + 1) to (i + 1) / (n + 1).

    This interpolates linearly across that band, in place of drawing a random point in it.
    """
    knots = np.concatenate([[0.0], pit.numpy(), [1.0]])
    return torch.from_numpy(np.interp(own.numpy(), knots, np.linspace(0, 1, len(knots))))
