"""The sentences and the plot for `method=abstain`, which bounds the error among its answers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter

from cardcp.report.canvas import BLUE, DOTTED, MOST_POINTS, RED, Plot, canvas, finish
from cardcp.report.formats import percent
from cardcp.report.run_results import Result


def abstains(metrics: Mapping[str, Any]) -> bool:
    return "delta" in metrics


def promise(metrics: Mapping[str, Any]) -> str:
    return (
        f"With probability {100 * (1 - metrics['delta']):g}% over the calibration rows, at most "
        f"{100 * metrics['alpha']:g}% of the answers are wrong."
    )


def outcome(metrics: Mapping[str, Any], rows: str) -> str:
    """Say how many of `rows`, such as "500 test rows", were answered, and how many wrongly."""
    if not metrics["answered"]:
        return f"None of {rows} was answered."
    return (
        f"{percent(metrics['answered'])} of {rows} were answered, and "
        f"{percent(metrics['answered_error'])} of those answers were wrong, for a limit of "
        f"{100 * metrics['alpha']:g}%."
    )


def risk_coverage(result: Result) -> Plot:
    metrics, order = result.metrics, np.argsort(-result.rows["confidence"], stable=True)
    counts, step = np.arange(1, len(order) + 1), 1 + len(order) // MOST_POINTS
    risks = np.cumsum(~result.rows["right"][order]) / counts
    figure, axes = canvas("rows answered, most confident first", "error among the answers")
    axes.plot(counts[::step] / len(counts), risks[::step], color=BLUE, label="test rows")
    axes.axhline(metrics["alpha"], label="limit", **DOTTED)
    if metrics["answered"]:
        reached = metrics["answered"], metrics["answered_error"]
        axes.plot(*reached, "o", color=RED, label="calibrated")
    highest = max(metrics["alpha"], risks[len(risks) // 10 :].max())
    axes.set(xlim=(0, 1.02), ylim=(0, 1.15 * highest))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return finish(figure, "Risk against coverage. Answering more rows brings more errors.")
