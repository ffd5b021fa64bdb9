"""A sweep as one HTML page that needs no other file, no script and no network."""

from cardcp.report.sweep.results import SweepResults
from cardcp.report.sweep.tables import legend, tables
from cardcp.report.templates import fill


def as_html(sweep_results: SweepResults) -> str:
    unfinished = sum(gap.state != "skipped" for gap in sweep_results.gaps)
    return fill(
        "sweep/page.html",
        title="Results",
        tables=tables(sweep_results),
        legend=legend(sweep_results),
        unfinished=unfinished,
        problems=sweep_results.problems,
    )
