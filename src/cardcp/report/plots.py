"""The report's figures. Series differ in shape as well as colour."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.report.findings import Findings, Result
from cardcp.report.summary import PRIOR

BLUE, ORANGE, GREY, PALE, RED = "#1f63b5", "#d9730d", "#8a8f98", "#c4c7cd", "#c62828"
MOST_POINTS = 2500
MOST_TARGETS = 3
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a column may be named $x$
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    figure: Figure
    caption: str


def model_plots(findings: Findings) -> Iterator[Plot]:
    result = findings.evaluations[0]
    if not result.figures["n_test"]:
        return
    if findings.preprocessing.classes:
        yield _reliability(findings, result)
        if "piw" in result.rows:
            yield _widths(result)
        return
    for target in range(min(findings.preprocessing.outputs, MOST_TARGETS)):
        yield _draws(findings, result, target)
        yield _quantile_bins(findings, result, target)


def calibration_plots(findings: Findings, result: Result) -> Iterator[Plot]:
    if not result.figures["n_test"] or result.figures["size"] is None:
        return
    if findings.preprocessing.classes:
        yield _set_sizes(result)
        return
    for target in range(min(findings.preprocessing.outputs, MOST_TARGETS)):
        yield _intervals(findings, result, target)


def _canvas(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 3.6), layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def _finish(figure: Figure, caption: str) -> Plot:
    figure.legend(loc="outside upper center", ncols=3, columnspacing=1.2, handletextpad=0.4)
    return Plot(figure, caption)


def _draws(findings: Findings, result: Result, target: int) -> Plot:
    rows = {name: column[:MOST_POINTS] for name, column in result.rows.items()}
    y, prior = rows["y"][:, target], rows["prior_mean"][:, target]
    x, name = rows.get("x", prior), findings.preprocessing.targets[target].name
    along = findings.preprocessing.features[0].name if "x" in rows else f"{PRIOR}(x)"
    figure, axes = _canvas(along, name)
    area = 2 if len(y) > 500 else 16
    axes.scatter(x, y, 2 * area + 12, PALE, linewidths=0, label="test rows")
    caption = f"The test rows, and {PRIOR}, which can follow only their average."
    if "draw" in rows:
        label = f"{findings.model_name} draws"
        axes.scatter(x, rows["draw"][:, target], area, BLUE, marker="x", lw=0.6, label=label)
        caption += " Each row has one draw: the two clouds should look alike."
    order = x.argsort()
    axes.plot(x[order], prior[order], color=ORANGE, linewidth=1.5, label=PRIOR)
    return _finish(figure, caption)


def _quantile_bins(findings: Findings, result: Result, target: int) -> Plot:
    name, n = findings.preprocessing.targets[target].name, result.figures["n_test"]
    figure, axes = _canvas(f"predicted decile of {name}", "share of test rows")
    axes.axhspan(
        *binom(n, 0.1).ppf([0.025, 0.975]) / n, color=GREY, alpha=0.2, lw=0, label="chance"
    )
    series = [
        ("prior_bin", f"{PRIOR} + noise", ORANGE, "s--"),
        ("bin", findings.model_name, BLUE, "o-"),
    ]
    for column, label, colour, style in series:
        if column in result.rows:
            shares = np.bincount(result.rows[column][:, target], minlength=10) / n
            axes.plot(range(1, 11), shares, style, color=colour, markersize=4, label=label)
    axes.set(xticks=range(1, 11), ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return _finish(
        figure,
        "Where the truth falls in the predicted distribution. Each decile should hold a tenth of "
        "the rows. A hump means too wide, and a bowl too narrow.",
    )


def _intervals(findings: Findings, result: Result, target: int) -> Plot:
    y, lower, upper = (result.rows[name][:200, target] for name in ("y", "lower", "upper"))
    places, covered = (lower + upper).argsort().argsort() + 1, result.rows["covered"][:200]
    name = findings.preprocessing.targets[target].name
    along = "test rows, by the middle of their interval"
    if "x" in findings.evaluations[0].rows:
        places = findings.evaluations[0].rows["x"][:200]
        along = findings.preprocessing.features[0].name
    figure, axes = _canvas(along, name)
    axes.vlines(places, lower, upper, BLUE, alpha=0.35, linewidth=1.2, label="interval")
    axes.scatter(places[covered], y[covered], 6, "black", linewidths=0, label="covered")
    axes.scatter(places[~covered], y[~covered], 22, RED, marker="x", lw=1.2, label="missed")
    return _finish(figure, f"The intervals of {len(y)} test rows, with the true values.")


def _reliability(findings: Findings, result: Result) -> Plot:
    figure, axes = _canvas("confidence in the top class", "accuracy")
    series = [("prior_", PRIOR, ORANGE, "s--"), ("", findings.model_name, BLUE, "o-")]
    for prefix, label, colour, style in series[: 2 if findings.model_name else 1]:
        confidence, right = (result.rows[prefix + name] for name in ("confidence", "top_is_right"))
        groups = np.array_split(confidence.argsort(), min(10, len(right)))
        points = np.array([(confidence[group].mean(), right[group].mean()) for group in groups])
        axes.plot(*points.T, style, color=colour, markersize=4, label=label)
    axes.axline((1, 1), slope=1, color=GREY, linewidth=1, linestyle=":", label="ideal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return _finish(
        figure, "Test rows in ten equal groups. Points below the dotted line are overconfident."
    )


def _widths(result: Result) -> Plot:
    figure, axes = _canvas("PIW of the true class", "share of those rows")
    widths, correct = result.rows["piw"], result.rows["correct"]
    edges = np.linspace(0, max(widths.max(), 1e-6), 11).tolist()
    for label, chosen, style in (
        ("right", correct, {"color": BLUE, "alpha": 0.6}),
        ("wrong", ~correct, {"color": RED, "histtype": "step", "hatch": "//"}),
    ):
        if count := chosen.sum():
            weights = np.full(count, 1 / count)
            axes.hist(widths[chosen], edges, weights=weights, label=f"{label} ({count})", **style)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _finish(
        figure, "How much the draws disagree about the true class. It should be more when wrong."
    )


def _set_sizes(result: Result) -> Plot:
    figure, axes = _canvas("classes in the set", "test rows")
    sizes, covered = result.rows["size"].astype(int), result.rows["covered"]
    hits, misses = (
        np.bincount(sizes[rows], minlength=sizes.max() + 1) for rows in (covered, ~covered)
    )
    places = np.arange(len(hits))
    axes.bar(places, hits, color=BLUE, label="covered")
    axes.bar(places, misses, bottom=hits, color="white", edgecolor=RED, hatch="///", label="missed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(sizes.min() - 1, sizes.max() + 1)
    return _finish(figure, "The sizes of the sets. A larger set marks a harder row.")
