"""A sweep as one HTML page that needs no other file, no script and no network."""

import jinja2

from cardcp.report.sweep import Survey
from cardcp.report.sweep_tables import legend, tables


def as_html(survey: Survey) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cardcp.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    unfinished = sum(gap.state != "skipped" for gap in survey.gaps)
    return environment.get_template("sweep_page.html").render(
        tables=tables(survey),
        legend=legend(survey),
        unfinished=unfinished,
        problems=survey.problems,
    )
