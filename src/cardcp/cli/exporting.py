"""`cardcp-export`: write the ONNX file of a run, and print its inputs and outputs."""

import warnings
from pathlib import Path

from cardcp.cli import terminal
from cardcp.errors import CardcpWarning
from cardcp.estimators.loading import opened
from cardcp.report.tables import elided
from cardcp.runs.job import Request
from cardcp.runs.predicting import check_no_new_calibration
from cardcp.runs.preparation import locate
from cardcp.training.hardware import Hardware


def export(request: Request, hardware: Hardware, quiet: bool) -> None:
    check_no_new_calibration(request, "Exporting")
    settings, run = request.settings, locate(request, hardware)
    if hardware.ranks.rank:
        return
    # Loading warns of a run with no calibration, which the export refuses anyway.
    with warnings.catch_warnings(action="ignore", category=CardcpWarning):
        model = opened(run.path, settings["calibration"], request.registry)
    path = Path(settings["output"] or "model.onnx").expanduser()
    with request.progress("Export", None):
        model.export(path, overwrite=settings["overwrite"])
    if not quiet:
        _describe(path)


def _describe(path: Path) -> None:
    import onnx

    model = onnx.load(path)
    about = {each.key: each.value for each in model.metadata_props}
    inputs, outputs = ([e.name for e in each] for each in (model.graph.input, model.graph.output))
    terminal.say(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB). It gives Python's answers.")
    terminal.say(f"Inputs: {elided(inputs, terminal.MOST_COLUMNS)}")
    terminal.say(f"Outputs: {', '.join(outputs)}")
    terminal.say(f"Calibration: {about['method']}, alpha={about['alpha']}")
