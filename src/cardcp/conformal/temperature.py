"""Temperature scaling, and the same for a blend of several sets of logits."""

import math
from collections.abc import Callable, Sequence

import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from cardcp.conformal.masks import fill_masked, mask_floor

FEWEST_ROWS_TO_BLEND = 200


def fit_temperature(logits_at: Callable[[float], Tensor], labels: Tensor) -> float:
    """Return the temperature, from 0.01 to 100, under which held-out labels are most likely.

    As in Platt scaling, the runner-up class gets the weight of one extra row. Without that, rows
    that are all classified rightly would drive the temperature to zero. Masked classes count as
    they would at `mask_floor`.

    Args:
        logits_at: Returns the logits at a temperature, shape (n, C).
        labels: Class numbers, shape (n,).
    """
    given = logits_at(1.0)
    filled = fill_masked(given, mask_floor(given))
    masked, losses = filled != given, _smoothed_nll(filled, labels)
    has_masks = bool(masked.any())

    def loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        logits = logits_at(temperature)
        if has_masks:
            logits = torch.where(masked, filled / temperature, logits)
        return losses(logits).mean().item()

    bounds = (math.log(0.01), math.log(100))
    return math.exp(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-3}).x)


def fit_blend(f: Tensor, others: Sequence[Tensor], labels: Tensor) -> list[float]:
    """Return the weights of f and of the others under which held-out labels are most likely.

    They are 1, 0, … unless the gain over f alone is more than its standard error, and more than
    free weights would gain by chance.

    Args:
        f: Logits that are already temperature-scaled, shape (n, C).
        others: Other logits, or corrections, each of shape (n, C).
        labels: Class numbers, shape (n,).
    """
    alone = [1.0, *[0.0] * len(others)]
    if len(labels) < FEWEST_ROWS_TO_BLEND:
        return alone
    parts = torch.stack([fill_masked(each, mask_floor(each)) for each in (f, *others)], -1)
    of_logits = _smoothed_nll(parts[..., 0], labels)

    def losses(weights: Sequence[float]) -> Tensor:
        return of_logits(parts @ parts.new_tensor(weights)).double()

    best = minimize(
        lambda weights: losses(weights).mean().item(),
        [0.6, *[0.2] * len(others)],
        method="Nelder-Mead",
        bounds=[(0, 1.5)] * len(alone),
        options={"xatol": 0.005},
    ).x.tolist()
    gains = losses(alone) - losses(best)
    real = gains.sum() > max(gains.std().item() * math.sqrt(len(labels)), len(alone))
    return best if real else alone


def _smoothed_nll(logits: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function for each row's NLL, label-smoothed towards its runner-up under `logits`."""
    smoothing, labels = 1 / (len(labels) + 2), labels[:, None]
    rivals = logits.scatter(1, labels, -math.inf).argmax(1, keepdim=True)

    def losses(candidate: Tensor) -> Tensor:
        log_p = candidate.log_softmax(1)
        return -log_p.gather(1, labels).lerp(log_p.gather(1, rivals), smoothing)[:, 0]

    return losses
