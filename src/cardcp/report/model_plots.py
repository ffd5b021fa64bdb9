"""Figures of the model: its draws over the data, and whether its probabilities are true."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.report import multilabel
from cardcp.report.canvas import BLUE, GREY, MOST_TARGETS, ORANGE, PALE, RED, Plot, canvas, finish
from cardcp.report.joint_plots import joint_plots
from cardcp.report.run_results import Result, RunResults
from cardcp.report.summary import PRIOR

MOST_POINTS = 2500


def model_plots(run_results: RunResults) -> Iterator[Plot]:
    result = run_results.evaluations[0]
    if not result.figures["n_test"]:
        return
    if "paths" in result.rows:
        yield _reverse_process(run_results, result)
    if run_results.preprocessing.multilabel:
        yield from multilabel.model_plots(run_results, result)
        return
    if run_results.preprocessing.classes:
        yield _reliability(run_results, result)
        if "piw" in result.rows:
            yield _widths(result)
        return
    yield from joint_plots(run_results, result)
    for target in range(min(run_results.preprocessing.outputs, MOST_TARGETS)):
        yield _draws(run_results, result, target)
        if result.rows.keys() & {"bin", "prior_bin"}:
            yield _quantile_bins(run_results, result, target)


def _reverse_process(run_results: RunResults, result: Result) -> Plot:
    paths, steps, (row,) = (result.rows[key] for key in ("paths", "path_steps", "path_row"))
    classes, truth = run_results.preprocessing.classes, result.rows["y"][row]
    (output,) = result.rows.get("path_output", [0])
    name = (
        f"y of class {classes[truth]}"
        if classes
        else run_results.preprocessing.targets[output].name
    )
    figure, axes = canvas("step of the sampler, from noise to y", name)
    lines = axes.plot(steps, paths.T, color=BLUE, linewidth=0.5, alpha=0.45)
    lines[0].set_label("paths")
    axes.plot(
        steps[-1], 1 if classes else truth[output], "*", color=RED, markersize=11, label="truth"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    ending = " Those that end at 1 draw the true class." if classes else ""
    return finish(
        figure,
        f"The reverse process for one uncertain test row. Each path starts as noise around "
        f"{PRIOR}, and ends as one draw.{ending}",
    )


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
    name, n = run_results.preprocessing.targets[target].name, result.figures["n_test"]
    figure, axes = canvas(f"predicted decile of {name}", "share of test rows")
    axes.axhspan(
        *binom(n, 0.1).ppf([0.025, 0.975]) / n, color=GREY, alpha=0.2, lw=0, label="chance"
    )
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


def _reliability(run_results: RunResults, result: Result) -> Plot:
    figure, axes = canvas("confidence in the top class", "accuracy")
    series = [("prior_", PRIOR, ORANGE, "s--"), ("", run_results.model_name, BLUE, "o-")]
    for prefix, label, colour, style in series:
        if not label or f"{prefix}confidence" not in result.rows:
            continue
        confidence, right = (result.rows[prefix + name] for name in ("confidence", "top_is_right"))
        groups = np.array_split(confidence.argsort(), min(10, len(right)))
        points = np.array([(confidence[group].mean(), right[group].mean()) for group in groups])
        axes.plot(*points.T, style, color=colour, markersize=4, label=label)
    axes.axline((1, 1), slope=1, color=GREY, linewidth=1, linestyle=":", label="ideal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return finish(
        figure, "Test rows in ten equal groups. Points below the dotted line are overconfident."
    )


def _widths(result: Result) -> Plot:
    figure, axes = canvas("PIW of the true class", "share of those rows")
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
    return finish(
        figure, "How much the draws disagree about the true class. It should be more when wrong."
    )
