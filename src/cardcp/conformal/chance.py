"""How much coverage on test rows varies by chance, if they are exchangeable with calibration rows.

A threshold at rank k among n scores covers a share Beta(k, n + 1 - k) of new rows, so the number
of covered test rows is beta-binomial. A weighted, segmented or online threshold is treated as such
a threshold among a smaller, effective number of scores.
"""

import math
from collections.abc import Mapping
from typing import Any

from scipy.stats import betabinom, binom

from cardcp.conformal.base import Method
from cardcp.conformal.threshold import rank, rows_needed
from cardcp.prediction import Segments

LEVEL = 0.005  # the significance level of `too_low`
ONLINE_ROWS = 5  # an online threshold varies like one from this many / alpha scores


def effective_size(method: Method, segments: Segments | None) -> float | None:
    """Return the n at which split CP's coverage would vary as much, or None for split CP."""
    fitted, alpha = method.fitted(), method.score.alpha
    if fitted.get("n_updated"):
        return ONLINE_ROWS / alpha
    if segments is None:
        return fitted.get("effective_rows")
    kept = fitted.get("effective_rows", method.n_level) / method.n_level
    variance = sum(
        (len(rows) / len(segments.names)) ** 2 / (kept * n)
        for name, rows in segments.members().items()
        if (n := method.segments.get(name, 0)) >= rows_needed(alpha)
    )
    return min(1 / variance, method.n_level) if variance else None


def covered_count(metrics: Mapping[str, Any]) -> Any:
    """Return the distribution of the number of covered rows, given a calibration's metrics."""
    alpha, n, n_test = metrics["alpha"], metrics["n_level"], metrics["n_test"]
    effective = metrics.get("n_effective")
    if distinct := metrics.get("n_distinct"):  # windows that overlap count for less
        effective = 1 / (1 / (effective or n or math.inf) + max(1e-9, 1 / distinct - 1 / n_test))
    if effective:
        return betabinom(n_test, (1 - alpha) * (effective + 1), alpha * (effective + 1))
    if metrics["method"] == "naive" or not n:
        return binom(n_test, 1 - alpha)
    k = rank(n, alpha)
    return betabinom(n_test, k, n + 1 - k) if k <= n else binom(n_test, 1)


def too_low(metrics: Mapping[str, Any]) -> bool:
    """Whether coverage is lower than chance allows, by a one-sided test at `LEVEL`.

    For `method=abstain`, it is whether the error among the answers is higher.
    """
    if answers := round(metrics.get("answered", 0) * metrics["n_test"]):
        errors = round(metrics["answered_error"] * answers)
        return bool(binom(answers, metrics["alpha"]).sf(errors - 1) <= LEVEL)
    if not metrics["n_test"] or metrics["coverage"] >= 1 - metrics["alpha"]:
        return False
    return bool(covered_count(metrics).cdf(round(metrics["coverage"] * metrics["n_test"])) <= LEVEL)
