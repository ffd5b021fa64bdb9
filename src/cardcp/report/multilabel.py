"""The report's sentences and plots for several labels a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from cardcp.report.canvas import BLUE, GREY, ORANGE, PALE, Plot, canvas, finish
from cardcp.report.formats import percent
from cardcp.report.run_results import Result, RunResults

MOST_NAMED, MOST_PLOTTED = 6, 20  # labels


def named(run_results: RunResults, mask: NDArray[Any]) -> str:
    """Return the labels of one row's mask."""
    names = [run_results.preprocessing.targets[place].name for place in mask.nonzero()[0]]
    more = len(names) - MOST_NAMED
    return ", ".join([*names[:MOST_NAMED], *[f"{more} more"] * (more > 0)]) or "none"


def promise(calibration: Result) -> str:
    share = f"{100 * (1 - calibration.figures['alpha']):g}"
    if calibration.figures["method"] == "risk":
        return f"on average {share}% of a row's true labels"
    return f"all the true labels for {share} of every 100 rows"


def outcome(calibration: Result) -> str:
    figures = calibration.figures
    return (
        f"{percent(1 - figures['risk'])} of a row's true labels on average, and all of them for "
        f"{percent(figures['all_labels_coverage'])}"
    )


def model_plots(run_results: RunResults, result: Result) -> Iterator[Plot]:
    rows = result.rows
    figure, axes = canvas("a label's chance", "share that are true")
    chance, true = rows["chance"].ravel(), rows["y"].ravel()
    bins = np.minimum(chance * 10, 9).astype(int)
    points = np.array([(chance[bins == i].mean(), true[bins == i].mean()) for i in np.unique(bins)])
    axes.plot(*points.T, "o-", color=BLUE, markersize=4, label="test rows")
    axes.axline((1, 1), slope=1, color=GREY, linewidth=1, linestyle=":", label="ideal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    yield finish(figure, "All labels of all test rows, in ten bins of their chance.")

    figure, axes = canvas("labels in a row", "test rows")
    series = [("prior_label", "f_φ", ORANGE, "s--"), ("label", run_results.model_name, BLUE, "o-")]
    most = 1 + max(rows[key].sum(1).max() for key in ("y", "prior_label", "label"))
    axes.bar(range(most), np.bincount(rows["y"].sum(1), minlength=most), color=PALE, label="truth")
    for key, label, colour, style in series:
        if label:
            counts = np.bincount(rows[key].sum(1), minlength=most)
            axes.plot(counts, style, color=colour, markersize=4, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    yield finish(
        figure, "How many labels the true sets have, and how many the likeliest sets have."
    )


def calibration_plots(run_results: RunResults, result: Result) -> Iterator[Plot]:
    y, members = result.rows["y"], result.rows["members"]
    figure, axes = canvas("labels in the set", "test rows")
    for label, mask, style in (
        ("truth", y, {"color": PALE}),
        ("calibrated", members, {"color": BLUE, "width": 0.4}),
    ):
        axes.bar(*np.unique(mask.sum(1), return_counts=True), label=label, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    yield finish(figure, "The sizes of the sets, beside the numbers of true labels.")

    shown = (-y.sum(0)).argsort(stable=True)[: min(MOST_PLOTTED, y.any(0).sum())]
    figure, axes = canvas("label, commonest first", "in the set when it is true")
    recalls = (y & members).sum(0)[shown] / y.sum(0)[shown]
    axes.plot(recalls, "o", color=BLUE, label="test rows")
    axes.axhline(1 - result.figures["alpha"], color=GREY, lw=1, linestyle=":", label="1 - alpha")
    names = [run_results.preprocessing.targets[place].name[:14] for place in shown]
    axes.set_xticks(range(len(shown)), names, rotation=90)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    yield finish(figure, "No single label has a guarantee. Rare ones are missed most.")
