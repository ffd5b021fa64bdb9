"""`report.html`: one page that needs no other file, no script and no network."""

import base64
import io
from collections.abc import Iterable, Iterator
from typing import Any

import yaml
from PIL import Image

from cardcp.report import coverage_words, summary
from cardcp.report.abstaining import abstains
from cardcp.report.canvas import Plot, styled
from cardcp.report.confidence_tables import confidence_tables
from cardcp.report.formats import percent
from cardcp.report.metric_names import COVERAGE
from cardcp.report.plots import calibration_plots, model_plots, over_time
from cardcp.report.run_results import Result, RunResults
from cardcp.report.tables import Table
from cardcp.report.targets import target_report
from cardcp.report.templates import fill
from cardcp.report.verdict import findings, problems

MOST_CACHED = 32
_recent: dict[str, list[dict[str, str]]] = {}


def render(run_results: RunResults, default: str | None = None) -> str:
    """Return the page. `default` names the calibration that predict uses by default."""
    metrics = run_results.evaluations[0].metrics
    # The paper's results are shown only beside metrics of its own data sets.
    data = "" if "input" in metrics else run_results.config["data"]["kind"]
    by_age = sorted(run_results.calibrations, key=_sequence)
    plotted = {(each.name, "input" in each.metrics): each for each in by_age if each.rows}.values()
    return fill(
        "page.html",
        title=run_results.title,
        verdicts=[*_verdicts(run_results, default)],
        n_test=metrics["n_test"],
        report=target_report(run_results),
        has_prior=run_results.has_prior,
        in_short=summary.in_plain_words(run_results),
        table=summary.comparison(run_results),
        remarks=summary.remarks(run_results),
        confidence=[*confidence_tables([metrics], run_results.model_name or "", data)],
        uncertain=[*_uncertain_images(run_results)],
        images=_images(run_results, run_results.evaluations[0], model_plots(run_results)),
        calibrations=[
            _section(run_results, result, any(result is each for each in plotted))
            for result in run_results.calibrations
        ],
        not_calibrated=coverage_words.NOT_CALIBRATED,
        config=yaml.safe_dump(dict(run_results.config), sort_keys=False, allow_unicode=True),
    )


def _sequence(result: Result) -> int:
    return int(result.metrics.get("sequence", 0))


def _verdicts(run_results: RunResults, default: str | None) -> Iterator[dict[str, Any]]:
    """Judge the calibration that was made or evaluated last, and then the default one."""
    newest = sorted(run_results.calibrations, key=_sequence)[-1:]
    for name in dict.fromkeys([*(each.name for each in newest), default]):
        if results := [each for each in run_results.calibrations if each.name == name]:
            # Its own result stays first, although an online update raises its sequence number.
            own, later = results[0], sorted(results[1:], key=_sequence)
            tested = [each for each in (own, *later) if each.metrics["n_test"]]
            use = "by default" if name == default else f"with calibration={name}"
            yield {
                "findings": findings(run_results, (tested or [own])[-1]),
                "which": f"{coverage_words.heading(own)}, which cardcp-predict uses {use}",
                "images": _draw(over_time(run_results, tested)),
            }


def _section(run_results: RunResults, result: Result, with_plots: bool) -> dict[str, Any]:
    """Return what the page shows of one result of a calibration."""
    metrics, plots = result.metrics, calibration_plots(run_results, result)
    known = {key: metric for key, metric in COVERAGE.items() if metrics.get(key) is not None}
    rows = [[metric.label, summary.written(metric, metrics[key])] for key, metric in known.items()]
    on = f", on {metrics['input']}" if "input" in metrics else ""
    return {
        "name": coverage_words.heading(result) + on,
        "sentences": [
            *coverage_words.sentences(run_results, result),
            *problems(run_results, result),
        ],
        "tables": [
            coverage_words.segments(result),
            *target_report(run_results).tables(result),
            Table([], [] if abstains(metrics) else rows),
        ],
        "images": _images(run_results, result, plots) if with_plots else [],
    }


def _uncertain_images(run_results: RunResults) -> Iterator[dict[str, Any]]:
    """Yield the least certain images, each with its truth, its prediction and up to three sets."""
    rows, report = run_results.evaluations[0].rows, target_report(run_results)
    on_same_rows = [each for each in run_results.calibrations if "input" not in each.metrics]
    for row, pixels in zip(rows.get("doubtful", ()), rows.get("thumbnails", ()), strict=True):
        Image.fromarray(pixels.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
        yield {
            "png": base64.b64encode(png.getvalue()).decode(),
            "truth": report.label_text(rows["y"][row]),
            "label": f"{report.label_text(rows['label'][row])}, {percent(rows['confidence'][row])}",
            "sets": [
                (each.name if len(on_same_rows) > 1 else "Set", f"{{{report.set_text(each, row)}}}")
                for each in on_same_rows[:3]
            ],
        }


def _images(
    run_results: RunResults, result: Result, lazy_plots: Iterable[Plot]
) -> list[dict[str, str]]:
    """Draw a result's plots, with a cache: a sweep rebuilds the page after each job."""
    key = repr((run_results.config, result.name, result.metrics))
    if key not in _recent:
        _recent[key] = _draw(lazy_plots)
        if len(_recent) > MOST_CACHED:
            del _recent[next(iter(_recent))]
    return _recent[key]


def _draw(lazy_plots: Iterable[Plot]) -> list[dict[str, str]]:
    with styled():
        return [
            {"png": base64.b64encode(p.png()).decode(), "caption": p.caption} for p in lazy_plots
        ]
