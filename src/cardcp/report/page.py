"""`report.html`: one page that needs no other file, no script and no network."""

import base64
from collections.abc import Iterable

import yaml

from cardcp.report import confidence, coverage_words, plain_words, summary
from cardcp.report.calibration_plots import calibration_plots
from cardcp.report.canvas import Plot, styled
from cardcp.report.findings import Findings, Result
from cardcp.report.model_plots import model_plots
from cardcp.report.templates import fill
from cardcp.report.verdict import over_time, verdicts

KEPT = 32
_recent: dict[str, list[dict[str, str]]] = {}


def render(findings: Findings, default: str | None = None) -> str:
    """Take the name of the calibration that is used by default."""
    by_age = sorted(findings.calibrations, key=lambda each: each.figures.get("sequence", 0))
    newest = {(each.name, "input" in each.figures): each for each in by_age if each.rows}
    return fill(
        "page.html",
        title=findings.title,
        verdicts=[(v, _draw(over_time(findings, v))) for v in verdicts(findings, default)],
        figures=findings.evaluations[0].figures,
        several=findings.preprocessing.target.continuous and findings.preprocessing.outputs > 1,
        has_prior=findings.has_prior,
        in_short=plain_words.sentences(findings),
        examples=plain_words.examples(findings),
        table=summary.comparison(findings),
        remarks=summary.remarks(findings),
        paper_figures=summary.paper_figures(findings.evaluations[0].figures),
        confidence=confidence.table(findings),
        doubtful=confidence.doubtful_images(findings),
        images=_images(findings, findings.evaluations[0], model_plots(findings)),
        calibrations=[
            {
                "sentence": coverage_words.coverage_sentence(findings, result),
                "remarks": coverage_words.remarks(findings, result),
                "segments": coverage_words.segments(result),
                "name": coverage_words.heading(result)
                + (f", on {result.figures['input']}" if "input" in result.figures else ""),
                "figures": summary.coverage_figures(result.figures),
                "images": _images(findings, result, calibration_plots(findings, result))
                if any(result is each for each in newest.values())
                else [],
            }
            for result in findings.calibrations
        ],
        not_calibrated=coverage_words.NOT_CALIBRATED,
        config=yaml.safe_dump(dict(findings.config), sort_keys=False, allow_unicode=True),
    )


def _images(findings: Findings, result: Result, lazy_plots: Iterable[Plot]) -> list[dict[str, str]]:
    """Draw a result's plots. A sweep rebuilds a page after each job, so recent ones are kept."""
    key = repr((findings.config, result.name, result.figures))
    if key not in _recent:
        _recent[key] = _draw(lazy_plots)
        if len(_recent) > KEPT:
            del _recent[next(iter(_recent))]
    return _recent[key]


def _draw(lazy_plots: Iterable[Plot]) -> list[dict[str, str]]:
    with styled():
        return [
            {"png": base64.b64encode(p.png()).decode(), "caption": p.caption} for p in lazy_plots
        ]
