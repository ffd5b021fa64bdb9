"""Temperature scaling."""

import math
from collections.abc import Callable

from scipy.optimize import minimize_scalar
from torch import Tensor


def fit_temperature(logits_at: Callable[[float], Tensor], labels: Tensor) -> float:
    """Return the temperature, from 0.01 to 100, under which held-out labels are most likely.

    As in Platt scaling, the runner-up class gets the weight of one extra row. Without that, rows
    that are all classified rightly would drive the temperature to zero.

    Args:
        logits_at: Returns the logits at a temperature, shape (n, C).
        labels: Class numbers, shape (n,).
    """
    doubt, labels = 1 / (len(labels) + 2), labels[:, None]
    rivals = logits_at(1.0).scatter(1, labels, -math.inf).argmax(1, keepdim=True)

    def loss(log_temperature: float) -> float:
        log_p = logits_at(math.exp(log_temperature)).log_softmax(1)
        return -log_p.gather(1, labels).lerp(log_p.gather(1, rivals), doubt).mean().item()

    bounds = (math.log(0.01), math.log(100))
    return math.exp(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-3}).x)
