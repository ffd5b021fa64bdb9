"""The verdict on a calibration: on which rows its coverage clearly fails, and the remedy."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cardcp.conformal.chance import LEVEL, covered_count, too_low
from cardcp.metrics.coverage import groups
from cardcp.report import abstaining
from cardcp.report.coverage_words import segment_coverages, tested_rows
from cardcp.report.formats import moment, percent
from cardcp.report.run_results import Result, RunResults
from cardcp.report.targets import target_report

SMALL_GAP = 0.05  # a part fails only if it is covered this much less than the target
LATEST_SHARES = (0.1, 0.25, 0.5)  # the shares of the rows that are tested as the latest period
RANGE_TESTS = 5  # the worst range counts as this many tests, since every table has one
MOST_NAMED = 3  # further classes or segments that fail
RECALIBRATE = (
    "Calibrate on recent labelled rows with cardcp-calibrate input=FILE. If labels keep coming, "
    "add method=online."
)
TEST_AGAIN = "Test it on more labelled rows with cardcp-evaluate input=FILE."
UPDATE = "Update it more often, in smaller batches, with cardcp-calibrate input=FILE."


class Finding(NamedTuple):
    """`state` is `fail`, `open` where the evidence is not enough, or `pass`."""

    state: str
    headline: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.headline} {self.remedy}".strip()


class _Part(NamedTuple):
    """A subset of the test rows. `own` says that it has a threshold of its own."""

    name: str
    rows: int
    coverage: float
    own: bool = False


def findings(run_results: RunResults, result: Result) -> list[Finding]:
    """Return the findings on all rows, on subsets of them and on new groups, worst first."""
    abstains = abstaining.abstains(result.metrics)
    parts = [] if abstains else [*_failing_parts(run_results, result)]
    if not {"input", "calibrated_on"} & result.metrics.keys():
        parts += _of_groups(run_results.evaluations[0].metrics)
    parts_pass = all(part.state == "pass" for part in parts)
    overall = _of_answers(result.metrics) if abstains else _overall(result.metrics, parts_pass)
    return sorted([overall, *parts], key=lambda each: ("fail", "open", "pass").index(each.state))


def problems(run_results: RunResults, result: Result) -> list[str]:
    """Return the findings that have a remedy, each as a paragraph."""
    return [str(each) for each in findings(run_results, result) if each.remedy]


def _overall(metrics: Mapping[str, Any], parts_pass: bool) -> Finding:
    target = f"a target of {100 * (1 - metrics['alpha']):g}%"
    if not metrics["n_test"]:
        return Finding("open", f"Coverage is not tested yet, for {target}.", TEST_AGAIN)
    found = f"{percent(metrics['coverage'])} of {tested_rows(metrics)} were covered, for {target}."
    if too_low(metrics):
        return Finding("fail", f"Coverage fails: {found}", _overall_remedy(metrics))
    if not parts_pass:
        return Finding("pass", f"In all, {found}")
    if 1 - metrics["alpha"] - metrics["coverage"] > SMALL_GAP:
        return Finding("open", f"Too few rows to tell: {found}", TEST_AGAIN)
    infinite = metrics["size"] is None and not metrics.get("side")
    return Finding("pass", f"Coverage holds: {found}" + " Some keep every y." * infinite)


def _of_answers(metrics: Mapping[str, Any]) -> Finding:
    if not metrics["n_test"]:
        return Finding("open", "The error among the answers is not tested yet.", TEST_AGAIN)
    found = abstaining.outcome(metrics, tested_rows(metrics))
    if not metrics["answered"]:
        return Finding("open", found, "Calibrate on more rows, or raise alpha.")
    if too_low(metrics):
        remedy = "Calibrate on recent labelled rows with cardcp-calibrate input=FILE."
        return Finding("fail", f"Too many answers are wrong: {found}", remedy)
    if metrics["answered_error"] - metrics["alpha"] > SMALL_GAP:
        return Finding("open", f"Too few rows to tell: {found}", TEST_AGAIN)
    return Finding("pass", f"The limit holds: {found}")


def _failing_parts(run_results: RunResults, result: Result) -> Iterator[Finding]:
    """Test each family of subsets at `LEVEL`, with Bonferroni's correction."""
    metrics = result.metrics
    for parts, tests, remedy in _families(run_results, result) if metrics["n_test"] else ():
        # If all the rows fail, only a part that does worse still is worth naming.
        bar = min(1 - metrics["alpha"], metrics["coverage"]) - SMALL_GAP
        p_values = {part: _p_value(metrics, part) for part in parts if part.coverage < bar}
        ranked = sorted(p_values, key=p_values.__getitem__)
        if not (failed := [part for part in ranked if p_values[part] * tests <= LEVEL]):
            continue
        worst, others = failed[0], failed[1:]
        if remedy == _overall_remedy(metrics):  # the periods overlap, so name only the worst
            others = []
        said = (
            f"Coverage fails for {worst.name}: {percent(worst.coverage)} of {worst.rows:,} such "
            f"rows were covered, for a target of {100 * (1 - metrics['alpha']):g}%."
        )
        if others:
            named = [f"{part.name} ({percent(part.coverage)})" for part in others[:MOST_NAMED]]
            more = [f"{len(others) - MOST_NAMED:,} more"] * (len(others) > MOST_NAMED)
            said += f" It also fails for {', '.join([*named, *more])}."
        yield Finding("fail", said, remedy)


def _overall_remedy(metrics: Mapping[str, Any]) -> str:
    """Return what to do if the rows as a whole, or the latest, are covered too seldom."""
    if metrics["method"] == "naive":
        return "Calibrate with method=cp."
    return UPDATE if metrics["method"] == "online" else RECALIBRATE


def _p_value(metrics: Mapping[str, Any], part: _Part) -> float:
    """Return how likely so low a coverage is, if the part's rows are covered as all should be."""
    own = {"n_test": part.rows}
    if part.own:  # its share of the calibration rows is taken to be that of the test rows
        own["n_effective"] = max(1, metrics["n_level"] * part.rows // metrics["n_test"])
    return float(covered_count({**metrics, **own}).cdf(round(part.coverage * part.rows)))


def _families(run_results: RunResults, result: Result) -> Iterator[tuple[list[_Part], int, str]]:
    """Yield each family of subsets, the number of tests that it counts as, and its remedy."""
    metrics, known = result.metrics, run_results.preprocessing
    again = "Calibrate on more rows like them, with cardcp-calibrate input=FILE."

    def calibrate(key: str, gain: str) -> str:
        return (
            f"Run cardcp-calibrate with {key}, which {gain}, and predict with calibration=latest."
        )

    if known.task == "classification":
        own = metrics["method"] == "classwise"
        of = f" of {known.targets[0].name}" if known.features else ""
        each = groups(result.rows, known.target.names)["class"]
        parts = [_Part(f"the class {name}{of}", *group, own) for name, group in each.items()]
        remedy = again if own else calibrate("method=classwise", "covers each class")
        yield parts, len(parts), remedy

    if latest := [*_latest(run_results, result)]:
        yield latest, len(latest), _overall_remedy(metrics)

    for own_parts in target_report(run_results).parts(result):
        yield [_Part(*each) for each in own_parts], len(own_parts), again

    parts = [
        _Part(f"rows where {metrics['by']} is {name}", metrics[f"n_segment_{name}"], share, True)
        for name, share in segment_coverages(metrics).items()
    ]
    yield parts, len(parts), again

    group = run_results.evaluations[0].metrics.get("group_column")  # method.by is no remedy for it
    if (column := metrics.get("worst_level_column")) not in (None, metrics.get("by"), group):
        name = f"rows where {column} is {metrics['worst_level']}"
        part = _Part(name, metrics["n_worst_level"], metrics["worst_level_coverage"])
        key = "method=cp " * (metrics["method"] not in ("cp", "ncp")) + f"method.by={column}"
        yield [part], metrics["n_levels"], calibrate(key, f"covers each {column}")

    # Only ranges of numbers: a single level was tested above.
    if {"≤", "≥"} & set(conditions := metrics.get("worst_rows", "")):
        name = f"rows where {conditions}"
        part = _Part(name, metrics["n_worst_rows"], metrics["worst_rows_coverage"])
        remedy = "Add a column that marks such rows, and calibrate with method.by=COLUMN."
        yield [part], RANGE_TESTS, remedy


def _latest(run_results: RunResults, result: Result) -> Iterator[_Part]:
    """Yield the last rows by `data.time`, or else those at the end of a file of new rows."""
    covered, times = result.rows["covered"], result.rows.get("time")
    if times is None and "input" not in result.metrics:
        return
    column = run_results.config["data"].get("time")
    for count in {int(share * len(covered)) for share in LATEST_SHARES} - {0}:
        if times is None:
            name, rows = f"the last rows of {result.metrics['input']}", covered[-count:]
        elif np.isfinite(start := np.sort(np.nan_to_num(times, nan=-np.inf))[-count]):
            shown = moment(start, run_results.preprocessing.time_kind(column))
            name, rows = f"the latest period, where {column} ≥ {shown}", covered[times >= start]
        else:
            continue
        if len(rows) < len(covered):
            yield _Part(name, len(rows), float(rows.mean()))


def _of_groups(metrics: Mapping[str, Any]) -> Iterator[Finding]:
    """Report the coverage of unseen groups and unduplicated rows, from `runs.hidden_groups`."""

    def measured(key: str, noun: str) -> str:
        return (
            f"would be covered {percent(metrics[f'{key}_coverage'])} of the time, for a target of "
            f"{100 * (1 - metrics[f'{key}_alpha']):g}%, as measured on {metrics[f'{key}_count']:,} "
            f"{noun} that a second model never saw."
        )

    if column := metrics.get("group_column"):
        yield Finding(
            "open" if metrics["new_groups_too_low"] else "pass",
            f"{column} looks like a group, and its values are on both sides of the split. New "
            f"groups {measured('new_groups', 'groups')}",
            f"If new rows will have new values of {column}, train with data.group={column}.",
        )
    if "distinct_rows_coverage" in metrics:
        yield Finding(
            "open" if metrics["distinct_rows_too_low"] else "pass",
            "The table has duplicate rows, which are on both sides of the split. Rows that are no "
            f"copies {measured('distinct_rows', 'distinct rows')}",
            "If they are copies, remove them, or name what they share with data.group.",
        )
