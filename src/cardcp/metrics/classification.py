"""Metrics of a classifier's labels and probabilities.

`by_row` needs only its own rows, so it can run on any chunks of a test set. `summary` takes its
columns, joined.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import cross_entropy

from cardcp.prediction import ClassPrediction

ECE_BINS = 15


def by_row(prediction: ClassPrediction, y: Tensor) -> dict[str, Tensor]:
    """Return the columns that `summary` and the plots need, each of shape (n,)."""
    rows = {"y": y, "label": prediction.label, "correct": prediction.label == y}
    rows |= _of_logits(prediction.logits, y)
    prior = {} if prediction.prior_logits is None else _of_logits(prediction.prior_logits, y)
    return rows | {f"prior_{name}": column for name, column in prior.items()}


def summary(rows: Mapping[str, Tensor]) -> dict[str, float | None]:
    """Return the metrics of `metrics.json`."""
    metrics: dict[str, float | None] = {"accuracy": mean(rows["correct"])}
    for prefix in ("", "prior_") if "prior_nll" in rows else ("",):
        confidence, right = rows[f"{prefix}confidence"], rows[f"{prefix}top_is_right"]
        metrics[f"{prefix}nll"] = mean(rows[f"{prefix}nll"])
        metrics[f"{prefix}ece"] = ece(confidence, right)
        metrics[f"{prefix}auroc"] = auroc(confidence, right)
    if "prior_nll" in rows:
        metrics["prior_accuracy"] = mean(rows["prior_top_is_right"])
    return metrics | {"n_test": len(rows["y"])}


def auroc(confidence: Tensor, right: Tensor) -> float | None:
    """Return the chance that a right answer is given with more confidence than a wrong one."""
    if right.all() or not right.any():
        return None
    from sklearn.metrics import roc_auc_score  # slow to import, and predicting does not need it

    return float(roc_auc_score(right, confidence))


def ece(confidence: Tensor, right: Tensor) -> float:
    """Return Σ_b |accuracy - confidence| · share of rows, over even bins of the confidence."""
    place = (confidence * ECE_BINS).long()
    return (place.bincount(right.double() - confidence).abs().sum() / len(place)).item()


def of_constant(seen: Tensor, y: Tensor) -> dict[str, float | None]:
    """Return the accuracy on `y` of always predicting the commonest class of `seen`."""
    return {"constant_accuracy": mean(y == seen.mode().values)}


def _of_logits(logits: Tensor, y: Tensor) -> dict[str, Tensor]:
    confidence, top = logits.double().softmax(1).max(1)
    nll = cross_entropy(logits.double(), y, reduction="none")
    return {"confidence": confidence, "top_is_right": top == y, "nll": nll}


def mean(values: Tensor) -> float | None:
    """Return the mean in float64, or None if there are no rows."""
    return values.double().mean().item() if len(values) else None
