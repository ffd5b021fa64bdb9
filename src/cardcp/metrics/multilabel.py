"""Metrics for several labels a row. Shapes: n rows, L labels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cardcp.conformal.risk import KeptLabels
from cardcp.distributions.label_sets import SetMixture
from cardcp.metrics import coverage
from cardcp.metrics.classification import mean
from cardcp.prediction import LabelPrediction


def by_row(prediction: LabelPrediction, y: Tensor) -> dict[str, Tensor]:
    """Return the columns that `summary` and the plots need."""
    alone = SetMixture.independent(prediction.logits.double())
    rows = {"y": y.bool(), "label": prediction.label, "chance": prediction.probabilities.float()}
    rows |= {"prior_label": prediction.logits > 0, "prior_nll": -alone.log_prob(y)}
    rows["confidence"] = (prediction.distribution or alone).log_prob(prediction.label).exp()
    return rows | ({"nll": -own.log_prob(y)} if (own := prediction.distribution) else {})


def summary(rows: Mapping[str, Tensor], seen: Tensor) -> dict[str, Any]:
    """`accuracy` is of whole sets. The Hamming loss thresholds each probability at 0.5."""
    y, (sets, counts) = rows["y"], seen.bool().unique(dim=0, return_counts=True)
    metrics: dict[str, Any] = {"n_test": len(y)}
    for prefix in ("", "prior_"):
        label, nll = rows[f"{prefix}label"], rows.get(f"{prefix}nll")
        f1 = 2 * (label & y).sum(1) / (label.sum(1) + y.sum(1))
        metrics[f"{prefix}accuracy"] = mean((label == y).all(1))
        metrics[f"{prefix}f1"] = mean(f1.nan_to_num(1.0))
        metrics[f"{prefix}hamming_loss"] = mean(rows["prior_label"] != y)
        metrics[f"{prefix}nll"] = None if nll is None else mean(nll)
    return metrics | {"constant_accuracy": mean((y == sets[counts.argmax()]).all(1))}


def covered_by_row(prediction: LabelPrediction, sets: KeptLabels, y: Tensor) -> dict[str, Tensor]:
    """`covered` is the share of true labels in the set for `risk`, or else whether all are."""
    p, missed = prediction.probabilities, sets.missed(y)
    rows = {"y": y.bool(), "members": sets.members, "size": sets.size, "missed": missed}
    rows["covered"] = 1 - missed if sets.by_share else missed == 0
    return rows | {"predicted": p.amax(1), "projections": coverage.projections(prediction, p)}


def coverage_summary(rows: coverage.Rows, alpha: float) -> dict[str, Any]:
    """`risk` is the mean share of true labels missed."""
    missed, y, members = rows["missed"], rows["y"], rows["members"]
    recalls = (y & members).sum(0)[y.any(0)] / y.sum(0)[y.any(0)]
    return coverage.summary(rows, alpha, None) | {
        "risk": float(missed.mean()),
        "all_labels_coverage": float((missed == 0).mean()),
        "worst_label_coverage": float(recalls.min(initial=1.0)),
        "infinite_share": float(members.all(1).mean()),
    }
