"""A run's plots: those of its kind of target, its reverse process, and its coverage."""

from collections.abc import Iterator

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binom

from cardcp.conformal.chance import covered_count
from cardcp.metrics.coverage import Group, groups
from cardcp.report.abstaining import abstains, risk_coverage
from cardcp.report.canvas import BLUE, DOTTED, PALE, RED, Plot, canvas, finish
from cardcp.report.formats import PRIOR
from cardcp.report.run_results import Result, RunResults
from cardcp.report.targets import target_report

MOST_LABELS = 12
MOST_PERIODS, FEWEST_ROWS_IN_PERIOD = 40, 50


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
    if abstains(result.metrics):
        yield risk_coverage(result)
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
    periods = np.array_split(order, np.clip(len(order) // FEWEST_ROWS_IN_PERIOD, 1, MOST_PERIODS))
    places = np.array([along[rows].mean() for rows in periods])
    shares = np.array([covered[rows].mean() for rows in periods])
    metrics = {**results[-1].metrics, "n_test": (count := len(periods[-1]))}
    low, high = covered_count(metrics).ppf([0.005, 0.995]) / count
    figure, axes = canvas(label, "coverage")
    figure.set_size_inches(8, 2.8)
    axes.axhspan(low, high, color=PALE, alpha=0.6, linewidth=0, label="chance")
    axes.axhline(1 - metrics["alpha"], label="target", **DOTTED)
    axes.plot(places, shares, "o-", color=BLUE, markersize=3, label="covered")
    if (failed := shares < low).any():
        axes.plot(places[failed], shares[failed], "x", color=RED, label="too low")
    if dated:  # Matplotlib counts days since 1970 too
        axes.xaxis_date()
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    yield finish(figure, f"Coverage over time. Each point is about {count:,} rows.")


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
        each = dict(sorted(each.items(), key=lambda item: item[1].coverage))
        label += ", worst first"
    figure, axes = canvas(label, "coverage")
    counts, shares = np.array(list(each.values())).T
    low, high = (binom(counts, target).ppf(level) / counts for level in (0.025, 0.975))
    places, edges = np.arange(len(each)), np.arange(len(each) + 1) - 0.5
    axes.stairs(high, edges, baseline=low, fill=True, color=PALE, alpha=0.6, label="chance")
    axes.axhline(target, label="target", **DOTTED)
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
