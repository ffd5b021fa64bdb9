"""What a calibration promised and how it did, the same for the terminal and the page."""

import re
from collections.abc import Mapping
from typing import Any

from cardcp.conformal.chance import too_low
from cardcp.conformal.cv_plus import CVPlus
from cardcp.conformal.threshold import FEWEST_ROWS_TO_TUNE, rows_needed
from cardcp.report.failures import failures, overall_remedy
from cardcp.report.formats import number, percent
from cardcp.report.run_results import Result, RunResults
from cardcp.report.summary import Table
from cardcp.report.targets import target_report
from cardcp.report.targets.regression import LEVEL_SETS

MOST_SEGMENTS = 40
NOT_CALIBRATED = "Not calibrated, so no coverage is guaranteed."
SPLITS = {
    "group": "The rows were split by group, so this is for new groups. Rows of a group are alike, "
    "so coverage is only approximate, and varies by more than that.",
    "time": "The rows were split by time, so nothing is guaranteed: coverage holds only while new "
    "rows behave like the calibration period's.",
}


def heading(calibration: Result) -> str:
    """Return the user's name for it, or else what it is."""
    metrics = calibration.metrics
    if metrics.get("named"):
        return calibration.name
    words = {"by": "by", "weights": "weighted by", "shift": "for", "calibrated_on": "from"}
    details = [f"{word} {metrics[key]}" for key, word in words.items() if key in metrics]
    return " ".join([re.sub(r"-[0-9a-f]{6}$", "", calibration.name), *details])


def coverage_sentence(run_results: RunResults, calibration: Result) -> str:
    """Say what was promised, what happened on the test rows, and whether the two agree."""
    metrics, report = calibration.metrics, target_report(run_results)
    noun, measure = report.regions(calibration)
    subject = f"The {100 * (1 - metrics['alpha']):g}% {noun} ({calibration.name})"
    if not metrics["n_test"]:
        return f"{subject} were calibrated on {metrics['n_calibration']:,} rows, and not tested."
    tested = f"rows of {metrics['input']}" if "input" in metrics else "test rows"
    size = _size(metrics["size"])
    if metrics["size"] is None and metrics.get("side"):  # the volume of many targets overflows
        measure, size = "volume^(1/d)", number(metrics["side"])
    elif metrics["size"] is None and 0 < (share := metrics["infinite_share"]) < 1:
        size = f"infinite, as {percent(share)} of them keep every y"
    said = (
        f"{subject} {report.outcome(calibration)} of {metrics['n_test']:,} {tested}, with mean "
        f"{measure} {size}.{report.aim(calibration)}"
    )
    said += _against_chance(metrics, bool(run_results.preprocessing.classes))
    said += "".join(
        f" {text}" for key, text in SPLITS.items() if run_results.config["data"].get(key)
    )
    worst = metrics["worst_decile_coverage"]
    if metrics["n_test"] >= 1000 and worst < 1 - metrics["alpha"] - 0.15:  # far beyond chance
        said += f" But in one decile of the prediction they covered only {percent(worst)}."
    if calibration.fell_back:
        said += f" NCP fell back to plain CP, because {calibration.fell_back}."
    return said


def remarks(run_results: RunResults, calibration: Result) -> list[str]:
    """Return what else the reader should know: of its guarantee, and of where it covers least."""
    metrics, said = calibration.metrics, []
    target = percent(1 - metrics["alpha"])
    if metrics["method"] == "cv_plus":
        least = max(0, 1 - 2 * metrics["alpha"] - (2 / metrics["n_level"]) ** 0.5)
        said.append(f"CV+ guarantees {percent(least)}, and in practice {target} or more.")
    if effective := metrics.get("effective_rows"):
        condition = f"{metrics.get('weights')} is the true density ratio"
        if "shift" in metrics:
            condition = (
                f"the weights estimated from {metrics['shift']} are right, which is unproven"
            )
        said.append(
            f"The weights leave {effective:,.0f} effective rows of {metrics['n_level']:,}. New "
            f"rows are covered at {target} if y given x is unchanged and {condition}."
        )
    if metrics.get("n_updated"):
        said.append(
            f"It had been updated with {metrics['n_updated']:,} rows, and had covered "
            f"{percent(metrics['running_coverage'])} of them. That tends to {target} on any "
            "sequence."
        )
    if rows := segments(calibration).rows:
        said.append(
            f"Each {metrics['by']} has its own threshold. The least covered is {rows[0][0]}: "
            f"{rows[0][2]} of {rows[0][1]} rows."
        )
    if "worst_rows" in metrics and metrics["worst_rows_coverage"] < metrics["coverage"]:
        own = {"coverage": metrics["worst_rows_coverage"], "n_test": metrics["n_worst_rows"]}
        said.append(
            f"Coverage is worst where {metrics['worst_rows']}: {percent(own['coverage'])} of "
            f"{own['n_test']:,} rows that the search did not see"
            f"{'' if too_low({**metrics, **own}) else ', which chance can explain'}."
        )
    plain = metrics["method"] == "cp" and not {"input", "by", "effective_rows"} & metrics.keys()
    if plain and metrics["n_calibration"] < FEWEST_ROWS_TO_TUNE and _suits_cv_plus(run_results):
        score = " score=residual" * (metrics["score"] in LEVEL_SETS)
        said.append(
            f"On a table this small, try method=cv_plus{score}: every row trains and calibrates."
        )
    if too_low(metrics):
        is_later = run_results.config["data"].get("time") and "input" not in metrics
        which = "the latest period, which the test rows are" if is_later else "these rows"
        said.append(f"Coverage fails for {which}. {overall_remedy(metrics)}")
    return said + [f"{each.headline} {each.remedy}" for each in failures(run_results, calibration)]


def segments(calibration: Result) -> Table:
    """Return the test rows' coverage by segment, worst first."""
    metrics, prefix = calibration.metrics, "coverage_segment_"
    shares = sorted((v, k.removeprefix(prefix)) for k, v in metrics.items() if k.startswith(prefix))
    rows = [
        [
            name,
            f"{metrics[f'n_segment_{name}']:,}",
            percent(share),
            _size(metrics[f"size_segment_{name}"]),
        ]
        for share, name in shares[:MOST_SEGMENTS]
    ]
    worst = f", the worst {len(rows)} of {len(shares):,}" * (len(shares) > len(rows))
    return Table([f"{metrics.get('by')}{worst}", "Rows", "Covered", "Mean size"], rows)


def _suits_cv_plus(run_results: RunResults) -> bool:
    known, data = run_results.preprocessing, run_results.config["data"]
    refused = data.get("time") or data.get("weight")
    return bool(known.features) and known.task in CVPlus.tasks and not refused


def _size(size: float | None) -> str:
    return "infinite" if size is None else number(size)


def _against_chance(metrics: Mapping[str, Any], classes: bool) -> str:
    low, high, coverage = metrics["chance_low"], metrics["chance_high"], metrics["coverage"]
    fault = " Coverage is too low: these rows are unlike the calibration rows." * too_low(metrics)
    if low is None and (metrics["method"] in ("cv_plus", "online") or "shift" in metrics):
        return fault
    if low is None:
        return " For this method nothing is guaranteed." + " Coverage is too low." * bool(fault)
    if metrics["n_calibration"] < (needed := rows_needed(metrics["alpha"])):
        return f" They keep every y, since this alpha needs {needed:,} calibration rows."
    said = f" Chance alone allows {percent(low)} to {percent(high)}"
    if coverage < low and not fault:
        return f"{said}. This is a little lower, so check again on more rows."
    if coverage > high and classes:
        return (
            f"{said}; sets cover more if the top class alone is enough, or classes have few rows."
        )
    return f"{said}.{fault}"
