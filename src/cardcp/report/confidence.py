"""How sure the model is of single rows: the CARD paper's table, and its least certain images."""

import base64
import io

import torch
from PIL import Image

from cardcp.metrics.classification import extreme_classes
from cardcp.report.formats import PRIOR, percent
from cardcp.report.metric_names import CONFIDENCE, CONFIDENCE_NOTE
from cardcp.report.run_results import RunResults
from cardcp.report.tables import ABSENT, Table
from cardcp.report.targets import target_report


def table(run_results: RunResults) -> Table:
    """Return lines for all rows and the best and worst class: the model's, then f_φ's."""
    result, classes = run_results.evaluations[0], run_results.preprocessing.target.names
    if "piw" not in result.rows:
        return Table([], [])

    def cell(key: str, share: bool) -> str:
        value = result.metrics.get(key)
        return ABSENT if value is None else f"{100 * value:.2f}" if share else f"{value:,}"

    best, worst = extreme_classes({k: torch.from_numpy(result.rows[k]) for k in ("y", "correct")})
    groups = {
        "": "All",
        "best_class_": f"Best class: {classes[best]}",
        "worst_class_": f"Worst class: {classes[worst]}",
    }
    rows = [
        [label, source, *(cell(prefix + among + k, m.share) for k, m in CONFIDENCE.items())]
        for among, label in groups.items()
        for prefix, source in {"": run_results.model_name or "", "prior_": PRIOR}.items()
        if f"{prefix}piw" in result.rows
    ]
    header = ["Rows", "Draws", *(metric.label for metric in CONFIDENCE.values())]
    return Table(header, rows, words=(0, 1), notes=[CONFIDENCE_NOTE])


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
