"""How sure the model is of single rows: the CARD paper's tables, and its least certain images."""

import base64
import io

from PIL import Image

from cardcp.report.confidence_tables import confidence_tables
from cardcp.report.formats import percent
from cardcp.report.run_results import RunResults
from cardcp.report.tables import Table
from cardcp.report.targets import target_report


def tables(run_results: RunResults) -> list[Table]:
    """The paper's rows are of its data sets, so they do not stand beside those of an `input`."""
    metrics = run_results.evaluations[0].metrics
    data = "" if "input" in metrics else run_results.config["data"]["kind"]
    return [*confidence_tables([metrics], run_results.model_name or "", data)]


def uncertain_images(run_results: RunResults) -> list[dict[str, object]]:
    """Return each image with its true class, the prediction, and its set in each calibration."""
    rows, report = run_results.evaluations[0].rows, target_report(run_results)
    on_same_rows = [each for each in run_results.calibrations if "input" not in each.metrics]
    cards: list[dict[str, object]] = []
    for row, pixels in zip(rows.get("doubtful", ()), rows.get("thumbnails", ()), strict=True):
        png, sets = io.BytesIO(), []
        Image.fromarray(pixels.transpose(1, 2, 0)).save(png, "PNG")
        for result in on_same_rows[:3]:
            words = report.kept(result, row)
            sets.append((result.name if len(on_same_rows) > 1 else "Set", f"{{{words}}}"))
        label = report.answer(rows["label"][row])
        cards.append(
            {
                "png": base64.b64encode(png.getvalue()).decode(),
                "truth": report.answer(rows["y"][row]),
                "label": f"{label}, {percent(rows['confidence'][row])}",
                "sets": sets,
            }
        )
    return cards
