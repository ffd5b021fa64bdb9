"""Figures for classes, and the paper's measures of confidence in a single row.

`by_row` needs only its own rows, so it can run on any pieces of a test set. `summary` takes its
columns, joined.
"""

import math
from collections.abc import Mapping

import torch
from scipy.special import stdtr
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import binary_calibration_error

from cardcp.prediction import ClassDraws, ClassPrediction

MAIN_FIGURES = ("accuracy", "prior_accuracy", "nll", "ece", "n_test")
SIGNIFICANCE = 0.05


def piw(draws: ClassDraws) -> Tensor:
    """Return the width of the central 95% of -(y_0 - 1)² over the draws, shape (n, C)."""
    lower, upper = draws.closeness.quantile(draws.y0.new_tensor([0.025, 0.975]), dim=1)
    return upper - lower


def t_test(draws: ClassDraws) -> Tensor:
    """Return the p-value, shape (n,), of a paired two-sided t-test of the two most voted classes.

    Identical draws give 0 if the two differ, and 1 if they do not.
    """
    probabilities, count = draws.probabilities, draws.y0.shape[1]
    top = (draws.votes + probabilities.mean(1) / 2).topk(2).indices  # probability parts equal votes
    gaps = probabilities.gather(2, top[:, None].expand(-1, count, -1)).diff()[..., 0]
    t = (gaps.mean(1).abs() * math.sqrt(count) / gaps.std(1)).nan_to_num(0.0, math.inf)
    return torch.from_numpy(2 * stdtr(count - 1, -t.numpy()))


def by_row(prediction: ClassPrediction, y: Tensor) -> dict[str, Tensor]:
    """Return the columns that `summary` and the plots need, each of shape (n,)."""
    rows = {"y": y, "correct": prediction.label == y} | _of_logits(prediction.logits, y)
    if prediction.prior_logits is not None:
        prior = _of_logits(prediction.prior_logits, y)
        rows |= {f"prior_{name}": column for name, column in prior.items()}
    if prediction.draw is not None:
        draws = prediction.draw()
        widths = piw(draws)
        rows |= {
            "piw": widths.gather(1, y[:, None])[:, 0],
            "correct_by_piw": widths.argmin(1) == y,
            "rejected": t_test(draws) < SIGNIFICANCE,
        }
    return rows


def summary(rows: Mapping[str, Tensor]) -> dict[str, float | None]:
    """Return the figures of `metrics.json`, with None for those of no rows."""
    figures: dict[str, float | None] = {"accuracy": _mean(rows["correct"])}
    for prefix in ("", "prior_") if "prior_nll" in rows else ("",):
        confidence, right = rows[f"{prefix}confidence"], rows[f"{prefix}top_is_right"]
        figures[f"{prefix}nll"] = _mean(rows[f"{prefix}nll"])
        figures[f"{prefix}ece"] = binary_calibration_error(confidence, right.long(), 15).item()
    if "prior_nll" in rows:
        figures["prior_accuracy"] = _mean(rows["prior_top_is_right"])
    if "piw" in rows:
        correct, rejected = rows["correct"], rows["rejected"]
        figures |= {
            "piw_correct": _mean(rows["piw"][correct]),
            "piw_incorrect": _mean(rows["piw"][~correct]),
            "accuracy_by_piw": _mean(rows["correct_by_piw"]),
            "accuracy_rejected": _mean(correct[rejected]),
            "accuracy_not_rejected": _mean(correct[~rejected]),
            "n_not_rejected": int((~rejected).sum()),
            "pavpu": _mean(correct == rejected),
        }
    return figures | {"n_test": len(rows["y"])}


def _of_logits(logits: Tensor, y: Tensor) -> dict[str, Tensor]:
    confidence, top = logits.double().softmax(1).max(1)
    nll = cross_entropy(logits.double(), y, reduction="none")
    return {"confidence": confidence, "top_is_right": top == y, "nll": nll}


def _mean(values: Tensor) -> float | None:
    return values.double().mean().item() if len(values) else None
