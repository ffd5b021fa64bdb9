"""Figures of a calibration: its sets or intervals, and where they cover too little."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.metrics.coverage import Group, groups
from cardcp.report import multilabel
from cardcp.report.canvas import BLUE, GREY, MOST_TARGETS, PALE, RED, Plot, canvas, finish
from cardcp.report.joint_plots import joint_plots
from cardcp.report.run_results import Result, RunResults

MOST_LABELS = 12


def calibration_plots(run_results: RunResults, result: Result) -> Iterator[Plot]:
    if not result.figures["n_test"] or result.figures["size"] is None:
        return
    classes, target = run_results.preprocessing.classes, 1 - result.figures["alpha"]
    if run_results.preprocessing.multilabel:
        yield from multilabel.calibration_plots(run_results, result)
    elif classes:
        yield _set_sizes(result)
    else:
        yield from joint_plots(run_results, result)
        for column in range(min(run_results.preprocessing.outputs, MOST_TARGETS)):
            yield _intervals(run_results, result, column)
    labels = {
        "decile": "decile of the top probability" if classes else "decile of the prediction",
        "size": "classes in the set" if classes else "fifth of the rows, by size",
        "class": "true class",
    }
    for by, each in groups(result.rows, classes).items():
        if len(each) > 1:
            names = {name: name.replace("_up", "+").replace("_", "–") for name in each}
            shown = {names[name] if by == "size" else name: group for name, group in each.items()}
            slab = result.figures["worst_slab_coverage"] if by == "decile" else None
            yield _coverage_by(labels[by], shown, target, slab)


def _coverage_by(label: str, each: dict[str, Group], target: float, slab: float | None) -> Plot:
    if many := len(each) > MOST_LABELS:
        each, label = (
            dict(sorted(each.items(), key=lambda i: i[1].coverage)),
            f"{label}, worst first",
        )
    figure, axes = canvas(label, "coverage")
    counts, shares = np.array(list(each.values())).T
    low, high = (binom(counts, target).ppf(level) / counts for level in (0.025, 0.975))
    places = np.arange(len(each))
    axes.stairs(
        high,
        np.arange(len(each) + 1) - 0.5,
        baseline=low,
        fill=True,
        color=PALE,
        alpha=0.6,
        label="chance",
    )
    axes.axhline(target, color=GREY, linewidth=1, linestyle=":", label="target")
    axes.plot(places, shares, "o", color=BLUE, markersize=2 if many else 5, label="test rows")
    if slab is not None:
        axes.axhline(slab, color=RED, linewidth=1, linestyle="--", label="worst slab")
    if not many:
        long = max(map(len, each)) > 6
        axes.set_xticks(places, [name[:14] for name in each], rotation=90 * long)
    axes.set_ylim(min(shares.min(), low.min(), 1 if slab is None else slab) - 0.02, 1.01)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish(figure, "Groups below the grey band are covered too seldom.")


def _intervals(run_results: RunResults, result: Result, target: int) -> Plot:
    y, lower, upper = (result.rows[name][:200, target] for name in ("y", "lower", "upper"))
    places, covered = (lower + upper).argsort().argsort() + 1, result.rows["covered"][:200]
    name = run_results.preprocessing.targets[target].name
    along = "test rows, by the middle of their interval"
    if "x" in result.rows:
        places = result.rows["x"][:200]
        along = run_results.preprocessing.features[0].name
    figure, axes = canvas(along, name)
    ends = (
        result.rows["ends"][:200] if "ends" in result.rows else np.stack([lower, upper], 1)[:, None]
    )
    lower, upper = ends.reshape(-1, 2).T
    axes.vlines(
        places.repeat(ends.shape[1]),
        lower,
        upper,
        "#a9c4e6",
        linewidth=1.2,
        label="interval",
        zorder=0,
    )
    axes.scatter(places[covered], y[covered], 6, "black", linewidths=0, label="covered")
    axes.scatter(places[~covered], y[~covered], 22, RED, marker="x", lw=1.2, label="missed")
    return finish(figure, f"The intervals of {len(y)} test rows, with the true values.")


def _set_sizes(result: Result) -> Plot:
    figure, axes = canvas("classes in the set", "test rows")
    sizes, covered = result.rows["size"].astype(int), result.rows["covered"]
    hits, misses = (
        np.bincount(sizes[rows], minlength=sizes.max() + 1) for rows in (covered, ~covered)
    )
    places = np.arange(len(hits))
    axes.bar(places, hits, color=BLUE, label="covered")
    axes.bar(places, misses, bottom=hits, color="white", edgecolor=RED, hatch="///", label="missed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlim(sizes.min() - 1, sizes.max() + 1)
    return finish(figure, "The sizes of the sets. A larger set marks a harder row.")
