"""What a calibration promised and how it did, for the terminal and the page."""

import re
from collections.abc import Mapping
from typing import Any

from cardcp.conformal.chance import too_low
from cardcp.report import abstaining
from cardcp.report.formats import mean_size, number, percent
from cardcp.report.run_results import Result, RunResults
from cardcp.report.tables import Table
from cardcp.report.targets import target_report

MOST_SEGMENTS = 40
NOT_CALIBRATED = "Not calibrated, so no coverage is guaranteed."
SPLITS = {
    "group": "The rows were split by group, so this is for new groups. Rows of a group are alike, "
    "so coverage is only approximate, and varies by more than that.",
    "time": "The rows were split by time, so nothing is guaranteed: coverage holds only while new "
    "rows behave like the calibration period's.",
}


def heading(calibration: Result) -> str:
    """Return the user's name for the calibration, or else its method, score and columns."""
    metrics = calibration.metrics
    if metrics.get("named"):
        return calibration.name
    words = {"by": "by", "weights": "weighted by", "shift": "for", "calibrated_on": "from"}
    details = [f"{word} {metrics[key]}" for key, word in words.items() if key in metrics]
    return " ".join([re.sub(r"-[0-9a-f]{6}$", "", calibration.name), *details])


def tested_rows(metrics: Mapping[str, Any]) -> str:
    rows = "windows" if "n_distinct" in metrics else "rows"
    which = f"{rows} of {metrics['input']}" if "input" in metrics else f"test {rows}"
    return "the steps of " * (rows == "windows") + f"{metrics['n_test']:,} {which}"


def sentences(run_results: RunResults, calibration: Result) -> list[str]:
    """Say what happened on the test rows, what is guaranteed, and where coverage is lowest."""
    metrics, report = calibration.metrics, target_report(run_results)
    splits = [SPLITS[key] for key in SPLITS if run_results.config["data"].get(key)]
    if abstaining.abstains(metrics):
        has_answers = metrics["n_test"] and metrics["answered"]  # otherwise the verdict tells
        found = abstaining.outcome(metrics, tested_rows(metrics)) if has_answers else ""
        return [f"Abstaining ({calibration.name}). {abstaining.promise(metrics)} {found}", *splits]
    noun, measure = report.regions(calibration)
    subject = f"The {100 * (1 - metrics['alpha']):g}% {noun} ({calibration.name})"
    if not metrics["n_test"]:
        return [f"{subject} were calibrated on {metrics['n_calibration']:,} rows, and not tested."]
    size = mean_size(metrics["size"])
    if metrics["size"] is None and metrics.get("side"):  # the volume of many targets overflows
        measure, size = "volume^(1/d)", number(metrics["side"])
    elif metrics["size"] is None:
        size += f", as {percent(metrics['infinite_share'])} of them keep every y"
    found = f"{subject} {report.outcome(calibration)} of {tested_rows(metrics)}"
    first = [f"{found}, with mean {measure} {size}.", _guarantee(metrics)]
    if too_low(metrics):
        first.append("Coverage is too low.")
    elif noun == "sets" and metrics["coverage"] > (metrics["chance_high"] or 1):
        first.append("Sets cover more where the likeliest answer alone is enough.")
    said = [" ".join(first), *splits]
    if (periods := metrics.get("periods", 0)) > 1:
        said.append(
            f"To allow for drift, the threshold is at least that of {periods} past periods."
        )
    if calibration.fell_back:
        said.append(f"NCP fell back to plain CP, because {calibration.fell_back}.")
    if effective := metrics.get("effective_rows"):
        said.append(
            f"The weights leave {effective:,.0f} effective rows of {metrics['n_level']:,}. "
            "Coverage holds if y given x is unchanged and the weights are right, which is unproven."
        )
    if rows := segments(calibration).rows:
        said.append(
            f"Each {metrics['by']} has its own threshold. The least covered is {rows[0][0]}: "
            f"{rows[0][2]} of {rows[0][1]} rows."
        )
    if "worst_rows" in metrics and metrics["worst_rows_coverage"] < metrics["coverage"]:
        said.append(
            f"Coverage is worst where {metrics['worst_rows']}: "
            f"{percent(metrics['worst_rows_coverage'])} of {metrics['n_worst_rows']:,} rows that "
            "the search did not see."
        )
    return said


def segment_coverages(metrics: Mapping[str, Any]) -> dict[str, float]:
    prefix = "coverage_segment_"
    return {key.removeprefix(prefix): v for key, v in metrics.items() if key.startswith(prefix)}


def segments(calibration: Result) -> Table:
    """Return the test rows' coverage by segment, worst first."""
    metrics, rows = calibration.metrics, []
    shares = segment_coverages(metrics)
    for name in sorted(shares, key=lambda name: (shares[name], name))[:MOST_SEGMENTS]:
        count, size = metrics[f"n_segment_{name}"], metrics[f"size_segment_{name}"]
        rows.append([name, f"{count:,}", percent(shares[name]), mean_size(size)])
    worst = f", the worst {len(rows)} of {len(shares):,}" * (len(shares) > len(rows))
    return Table([f"{metrics.get('by')}{worst}", "Rows", "Covered", "Mean size"], rows)


def _guarantee(metrics: Mapping[str, Any]) -> str:
    if (low := metrics["chance_low"]) is not None:
        return f"Chance alone allows {percent(low)} to {percent(metrics['chance_high'])}."
    if metrics["method"] == "cv_plus":
        least = max(0, 1 - 2 * metrics["alpha"] - (2 / metrics["n_level"]) ** 0.5)
        return f"CV+ guarantees {percent(least)}, and in practice reaches the target."
    if metrics.get("n_updated"):
        return (
            f"It had been updated with {metrics['n_updated']:,} rows, and had covered "
            f"{percent(metrics['running_coverage'])} of them. That tends to the target."
        )
    return "For this calibration nothing is guaranteed."
