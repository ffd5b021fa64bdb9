"""The report of a regression."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.report.canvas import BLUE, GREY, MOST_POINTS, ORANGE, PALE, RED, Plot, canvas, finish
from cardcp.report.formats import PRIOR, number
from cardcp.report.run_results import Result, RunResults
from cardcp.report.targets.base import TargetReport

MOST_TARGETS = 3  # that get plots of their own
LEVEL_SETS = ("density", "hdr")  # the scores whose regions are no boxes
OUTLINE_STYLES = ((BLUE, "-"), (ORANGE, "--"), (RED, "-."), (GREY, ":"))


class RegressionReport(TargetReport):
    region = "a range"

    def regions(self, calibration: Result) -> tuple[str, str]:
        noun, measure = ("intervals", "length") if self.known.outputs == 1 else ("boxes", "volume")
        return "regions" if calibration.metrics["score"] in LEVEL_SETS else noun, measure

    def plain_accuracy(self, result: Result) -> str:
        rows, metrics = result.rows, result.metrics
        said = (
            f"Its best guess was off by {number(metrics['rmse'])} (the root mean square error); "
            "always guessing the average of the training rows is off by "
            f"{number(metrics['constant_rmse'])}."
        )
        if "seen" not in rows or self.known.outputs > 1:
            return said
        guesses = rows["mean"], np.median(rows["seen"])
        ours, constant = (number(np.median(abs(rows["y"] - guess))) for guess in guesses)
        return (
            f"{said} Typically it was off by {ours} (the median error); always guessing the middle "
            f"value of the training rows is off by {constant}."
        )

    def against_constant(self, result: Result, prefix: str) -> str | None:
        ours, constant = result.metrics[f"{prefix}rmse"], result.metrics["constant_rmse"]
        useless = ours >= 0.99 * constant
        return f"RMSE {number(ours)} against {number(constant)}" if useless else None

    def model_plots(self, result: Result) -> Iterator[Plot]:
        yield from _joint_plots(self.run_results, result)
        for target in range(min(self.known.outputs, MOST_TARGETS)):
            yield _draws(self.run_results, result, target)
            if result.rows.keys() & {"bin", "prior_bin"}:
                yield _quantile_bins(self.run_results, result, target)

    def calibration_plots(self, result: Result) -> Iterator[Plot]:
        yield from _joint_plots(self.run_results, result)
        for target in range(min(self.known.outputs, MOST_TARGETS)):
            yield _intervals(self.run_results, result, target)


def _draws(run_results: RunResults, result: Result, target: int) -> Plot:
    rows = {name: column[:MOST_POINTS] for name, column in result.rows.items()}
    line = PRIOR if run_results.has_prior else "the mean"
    y, mean = rows["y"][:, target], rows.get("prior_mean", rows["mean"])[:, target]
    x, name = rows.get("x", mean), run_results.preprocessing.targets[target].name
    along = run_results.preprocessing.features[0].name if "x" in rows else f"prediction of {line}"
    figure, axes = canvas(along, name)
    area = 2 if len(y) > 500 else 16
    axes.scatter(x, y, 2 * area + 12, PALE, linewidths=0, label="test rows")
    caption = f"The test rows, and {line}, which can follow only their average."
    if "draw" in rows:
        label = f"{run_results.model_name} draws"
        axes.scatter(x, rows["draw"][:, target], area, BLUE, marker="x", lw=0.6, label=label)
        caption += " Each row has one draw: the two clouds should look alike."
    order = x.argsort()
    axes.plot(x[order], mean[order], color=ORANGE, linewidth=1.5, label=line)
    return finish(figure, caption)


def _quantile_bins(run_results: RunResults, result: Result, target: int) -> Plot:
    name, n = run_results.preprocessing.targets[target].name, result.metrics["n_test"]
    figure, axes = canvas(f"predicted decile of {name}", "share of test rows")
    low, high = binom(n, 0.1).ppf([0.025, 0.975]) / n
    axes.axhspan(low, high, color=GREY, alpha=0.2, lw=0, label="chance")
    series = [
        ("prior_bin", f"{PRIOR} + noise", ORANGE, "s--"),
        ("bin", run_results.model_name, BLUE, "o-"),
    ]
    for column, label, colour, style in series:
        if column in result.rows:
            shares = np.bincount(result.rows[column][:, target], minlength=10) / n
            axes.plot(range(1, 11), shares, style, color=colour, markersize=4, label=label)
    axes.set(xticks=range(1, 11), ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return finish(
        figure,
        "Where the truth falls in the predicted distribution. Each decile should hold a tenth of "
        "the rows. A hump means too wide, and a bowl too narrow.",
    )


def _intervals(run_results: RunResults, result: Result, target: int) -> Plot:
    y, lower, upper = (result.rows[name][:200, target] for name in ("y", "lower", "upper"))
    places, covered = (lower + upper).argsort().argsort() + 1, result.rows["covered"][:200]
    name = run_results.preprocessing.targets[target].name
    along = "test rows, by the middle of their interval"
    model = run_results.evaluations[0].rows  # a calibration's folder holds no row's inputs
    if "x" in model and np.array_equal(model["y"], result.rows["y"]):
        places = model["x"][:200]
        along = run_results.preprocessing.features[0].name
    figure, axes = canvas(along, name)
    hulls = np.stack([lower, upper], 1)[:, None]
    ends = result.rows.get("ends", hulls)[:200]  # shape (rows, pieces, 2)
    across, (lower, upper) = places.repeat(ends.shape[1]), ends.reshape(-1, 2).T
    axes.vlines(across, lower, upper, "#a9c4e6", linewidth=1.2, label="interval", zorder=0)
    axes.scatter(places[covered], y[covered], 6, "black", linewidths=0, label="covered")
    axes.scatter(places[~covered], y[~covered], 22, RED, marker="x", lw=1.2, label="missed")
    return finish(figure, f"The intervals of {len(y)} test rows, with the true values.")


def _joint_plots(run_results: RunResults, result: Result) -> Iterator[Plot]:
    """Yield the plots of several targets together, for which the result has the columns."""
    if "draws" in result.rows:
        yield _paths(result) if result.rows["y"].shape[1] > 2 else _errors(run_results, result)
    if "outline" in result.rows and np.isfinite(result.rows["outline"]).any():
        yield _regions(run_results, result)


def _paths(result: Result) -> Plot:
    rows = result.rows
    row = rows["energy"].argsort(kind="stable")[len(rows["y"]) // 2]
    mean, places = rows["mean"][row], np.arange(1, rows["y"].shape[1] + 1)
    figure, axes = canvas("target, in the order given", "difference from the mean")
    ends = rows["lower"][row] - mean, rows["upper"][row] - mean
    axes.fill_between(places, *ends, color=PALE, alpha=0.5, linewidth=0, label="central 95%")
    lines = axes.plot(places, (rows["draws"][row] - mean).T, color=BLUE, linewidth=0.7, alpha=0.6)
    lines[0].set_label("draws")
    axes.plot(places, rows["y"][row] - mean, "--", color=RED, label="truth")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(
        figure,
        "Joint draws for the test row with the median energy score, each as a path through the "
        "targets. The truth should look like one of them.",
    )


def _errors(run_results: RunResults, result: Result) -> Plot:
    y, draw, mean = (result.rows[name][:MOST_POINTS] for name in ("y", "draw", "mean"))
    figure, axes = canvas(*(f"{t.name} minus its mean" for t in run_results.preprocessing.targets))
    errors, drawn = y - mean, draw - mean
    axes.scatter(errors[:, 0], errors[:, 1], s=16, c=PALE, linewidths=0, label="test rows")
    axes.scatter(drawn[:, 0], drawn[:, 1], s=3, c=BLUE, linewidths=0, label="one draw each")
    return finish(figure, "How the two targets err together. The clouds should have one shape.")


def _regions(run_results: RunResults, result: Result) -> Plot:
    outlines, y = result.rows["outline"], result.rows["y"]
    drawn = np.isfinite(outlines).any((1, 2)).nonzero()[0][: len(OUTLINE_STYLES)]
    figure, axes = canvas(*(target.name for target in run_results.preprocessing.targets))
    for row, (colour, style) in zip(drawn, OUTLINE_STYLES, strict=False):
        axes.plot(*outlines[row].T, style, color=colour, linewidth=1.2, label=f"row {row + 1}")
        axes.plot(*y[row], "*", color=colour, markersize=9)
    axes.autoscale_view()
    axes.autoscale(False)  # far-flung rows would shrink the regions to dots
    axes.scatter(y[:MOST_POINTS, 0], y[:MOST_POINTS, 1], s=4, c=PALE, linewidths=0, zorder=0)
    return finish(figure, "Some test rows' regions, with each one's truth as a star, among all y.")
