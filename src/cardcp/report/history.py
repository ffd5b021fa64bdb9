"""The plot of a calibration's coverage over time."""

from collections.abc import Iterator

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from cardcp.conformal.chance import covered_count
from cardcp.report.abstaining import abstains
from cardcp.report.canvas import BLUE, GREY, PALE, RED, Plot, canvas, finish
from cardcp.report.run_results import Result, RunResults

MOST_PERIODS, FEWEST_ROWS = 40, 50  # of the plot, and in each period


def over_time(run_results: RunResults, results: list[Result]) -> Iterator[Plot]:
    """Plot the results' coverage along `data.time`, or else in the order of their rows."""
    time = run_results.config["data"].get("time")
    if not results or not (time or "input" in results[-1].metrics) or abstains(results[-1].metrics):
        return
    covered = np.concatenate([each.rows["covered"] for each in results])
    along, label = np.arange(len(covered)) + 1.0, "rows, in the order in which they were evaluated"
    dated = False
    if all("time" in each.rows for each in results):
        along, label = np.concatenate([each.rows["time"] for each in results]), time
        dated = run_results.preprocessing.time_kind(time) == "date"
    order = along.argsort(stable=True)[: np.isfinite(along).sum()]
    if not len(order):
        return
    periods = np.array_split(order, np.clip(len(order) // FEWEST_ROWS, 1, MOST_PERIODS))
    places, shares = (
        np.array([each[rows].mean() for rows in periods]) for each in (along, covered)
    )
    metrics = {**results[-1].metrics, "n_test": (count := len(periods[-1]))}
    low, high = covered_count(metrics).ppf([0.005, 0.995]) / count
    figure, axes = canvas(label, "coverage")
    figure.set_size_inches(8, 2.8)
    axes.axhspan(low, high, color=PALE, alpha=0.6, linewidth=0, label="chance")
    axes.axhline(1 - metrics["alpha"], color=GREY, linewidth=1, linestyle=":", label="target")
    axes.plot(places, shares, "o-", color=BLUE, markersize=3, label="covered")
    if (failed := shares < low).any():
        axes.plot(places[failed], shares[failed], "x", color=RED, label="too low")
    if dated:  # Matplotlib counts days since 1970 too
        axes.xaxis_date()
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    yield finish(figure, f"Coverage over time. Each point is about {count:,} rows.")
