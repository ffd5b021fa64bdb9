"""A run's plots: those of its kind of target, its reverse process, and its coverage by group."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.metrics.coverage import Group, groups
from cardcp.report import abstaining
from cardcp.report.canvas import BLUE, GREY, PALE, RED, Plot, canvas, finish
from cardcp.report.formats import PRIOR
from cardcp.report.run_results import Result, RunResults
from cardcp.report.targets import target_report

MOST_LABELS = 12


def model_plots(run_results: RunResults) -> Iterator[Plot]:
    result = run_results.evaluations[0]
    if not result.metrics["n_test"]:
        return
    if "paths" in result.rows:
        yield _reverse_process(run_results, result)
    yield from target_report(run_results).model_plots(result)


def calibration_plots(run_results: RunResults, result: Result) -> Iterator[Plot]:
    if not result.metrics["n_test"] or result.metrics["size"] is None:
        return
    if abstaining.abstains(result.metrics):
        yield abstaining.risk_coverage(result)
        return
    report, target = target_report(run_results), 1 - result.metrics["alpha"]
    yield from report.calibration_plots(result)
    found = groups(result.rows, run_results.preprocessing.classes) if report.groups else {}
    for by, each in found.items():
        if len(each) > 1:
            names = {name: name.replace("_up", "+").replace("_", "–") for name in each}
            shown = {names[name] if by == "size" else name: group for name, group in each.items()}
            slab = result.metrics["worst_slab_coverage"] if by == "decile" else None
            yield _coverage_by(report.groups[by], shown, target, slab)


def _reverse_process(run_results: RunResults, result: Result) -> Plot:
    paths, steps, (row,) = (result.rows[key] for key in ("paths", "path_steps", "path_row"))
    (output,) = result.rows.get("path_output", [0])
    name, truth, remark = target_report(run_results).path_end(result.rows["y"][row], output)
    figure, axes = canvas("step of the sampler, from noise to y", name)
    lines = axes.plot(steps, paths.T, color=BLUE, linewidth=0.5, alpha=0.45)
    lines[0].set_label("paths")
    axes.plot(steps[-1], truth, "*", color=RED, markersize=11, label="truth")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(
        figure,
        f"The reverse process for one uncertain test row. Each path starts as noise around "
        f"{PRIOR}, and ends as one draw.{remark}",
    )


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
