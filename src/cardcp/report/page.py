"""`report.html`: one page that needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Iterable

import jinja2
import matplotlib
import yaml

from cardcp.report import plots, summary
from cardcp.report.findings import Findings


def render(findings: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cardcp.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=findings.title,
        figures=findings.evaluations[0].figures,
        table=summary.comparison(findings),
        remarks=summary.remarks(findings),
        paper_figures=summary.paper_figures(findings.evaluations[0].figures),
        images=_images(plots.model_plots(findings)),
        calibrations=[
            {
                "sentence": summary.coverage_sentence(findings, result),
                "images": _images(plots.calibration_plots(findings, result)),
            }
            for result in findings.calibrations
        ],
        not_calibrated=summary.NOT_CALIBRATED,
        config=yaml.safe_dump(dict(findings.config), sort_keys=False, allow_unicode=True),
    )


def _images(lazy_plots: Iterable[plots.Plot]) -> list[dict[str, str]]:
    images = []
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for plot in lazy_plots:
            png = io.BytesIO()
            plot.figure.savefig(png, format="png", dpi=160)
            images.append(
                {"png": base64.b64encode(png.getvalue()).decode(), "caption": plot.caption}
            )
    return images
