"""The opening of a run's page: whether coverage holds, what to do if not, and its history."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from cardcp.conformal.chance import covered_count, too_low
from cardcp.report.canvas import BLUE, GREY, PALE, RED, Plot, canvas, finish
from cardcp.report.coverage_words import heading
from cardcp.report.failures import SMALL_GAP, failures, overall_remedy
from cardcp.report.formats import percent
from cardcp.report.run_results import Result, RunResults

MOST_PERIODS, FEWEST_ROWS = 40, 50  # of the plot, and in each period


@dataclass(frozen=True)
class Verdict:
    """On one calibration, whose `results` are oldest first. `state` is pass, fail or open."""

    state: str
    headline: str
    sentences: list[str]
    results: list[Result]


def verdicts(run_results: RunResults, default: str | None) -> list[Verdict]:
    """Judge the calibration that was made or evaluated last, and then the one that is `default`."""
    newest = sorted(run_results.calibrations, key=_sequence)[-1:]
    names = dict.fromkeys([*(each.name for each in newest), default])
    own = ([each for each in run_results.calibrations if each.name == name] for name in names)
    # A calibration's own result comes first, and is the oldest, though each update renumbers it.
    return [_verdict(run_results, [r[0], *sorted(r[1:], key=_sequence)], default) for r in own if r]


def _sequence(result: Result) -> int:
    return int(result.metrics.get("sequence", 0))


def _verdict(run_results: RunResults, results: list[Result], default: str | None) -> Verdict:
    name, metrics = heading(results[0]), results[-1].metrics
    target = f"{100 * (1 - metrics['alpha']):g}%"
    use = "by default" if results[0].name == default else f"with calibration={results[0].name}"
    said = [f"This is the calibration {name}, which cardcp-predict uses {use}."]
    if not (tested := [each for each in results if each.metrics["n_test"]]):
        said.append("Test it on newer labelled rows with cardcp-evaluate input=FILE.")
        return Verdict("open", f"Not tested yet. The target is {target} coverage.", said, [])
    metrics = tested[-1].metrics
    found = f"{percent(metrics['coverage'])} of {_rows(metrics)} were covered"
    if len(tested) > 1:
        first = tested[0].metrics
        said.append(f"At first it covered {percent(first['coverage'])} of {_rows(first)}.")
    found, gap = f"{found}, for a target of {target}.", 1 - metrics["alpha"] - metrics["coverage"]
    parts = sorted(failures(run_results, tested[-1]), key=lambda part: part.state == "pass")
    each = [f"{part.headline} {part.remedy}" for part in parts]
    if too_low(metrics):
        return Verdict("fail", f"Coverage fails: {found}", [*said, _advice(metrics), *each], tested)
    if parts and parts[0].state != "pass":
        said = [f"What to do: {parts[0].remedy}", *each[1:], f"In all, {found}", *said]
        return Verdict(parts[0].state, parts[0].headline, said, tested)
    said += each
    if gap > SMALL_GAP:
        said.append("Chance can explain that gap among so few rows. Evaluate it on more.")
        return Verdict("open", f"Too few rows to tell: {found}", said, tested)
    said += ["The gap to the target is within chance for so many rows."] * (gap > 0)
    if metrics["size"] is None and not metrics.get("side"):
        said.append("Some rows keep every value, for lack of calibration rows like them.")
    return Verdict("pass", f"Coverage holds: {found}", said, tested)


def _rows(metrics: Any) -> str:
    which = f"rows of {metrics['input']}" if "input" in metrics else "test rows"
    return f"{metrics['n_test']:,} {which}"


def _advice(metrics: Any) -> str:
    return (
        f"What to do: do not rely on it for such rows. {overall_remedy(metrics)} If the best "
        "guesses have got worse too, train again on recent rows."
    )


def over_time(run_results: RunResults, verdict: Verdict) -> Iterator[Plot]:
    """Plot coverage along `data.time`, or else along the rows in the order in which they came."""
    results, time = verdict.results, run_results.config["data"].get("time")
    if not results or not (time or "input" in results[-1].metrics):
        return
    covered = np.concatenate([each.rows["covered"] for each in results])
    along, label = np.arange(len(covered)) + 1.0, "rows, in the order in which they were evaluated"
    dated = False
    if all("time" in each.rows for each in results):
        along, label = np.concatenate([each.rows["time"] for each in results]), time
        dated = run_results.preprocessing.kinds[time] == "date"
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
