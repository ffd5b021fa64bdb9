"""The top of a run's page, for a reader who knows the data and none of the methods."""

from typing import Any

import numpy as np

from cardcp.report import multilabel
from cardcp.report.formats import number
from cardcp.report.run_results import Result, RunResults
from cardcp.report.summary import Table

EXAMPLES = 5


def sentences(run_results: RunResults) -> list[str]:
    """Say what a prediction is, what it promises, and how it did."""
    figures, known = run_results.evaluations[0].figures, run_results.preprocessing
    n, targets, classes = figures["n_test"], known.targets, not known.target.continuous
    name = ", ".join(target.name for target in targets[:3]) + ", …" * (len(targets) > 3)
    name = name if known.features or not classes else "its class"  # an image's, or of logits
    name = f"which of {len(targets)} labels it has" if known.multilabel else name
    kind = "a short list of answers" if classes else "a range"
    said = [f"For each new row, the model gives a best guess of {name}."]
    if calibration := _shown(run_results):
        share = f"the truth for {100 * (1 - calibration.figures['alpha']):g} of every 100 rows"
        share = multilabel.promise(calibration) if known.multilabel else share
        said[0] += (
            f" It also gives {kind}, which is meant to hold {share}. That is for "
            "rows like those that it learned from, taken together: it is no promise for any one."
        )
        split = any(run_results.config["data"].get(key) for key in ("time", "group"))
        if split or (n and calibration.figures["chance_low"] is None):
            said[0] += " Here it is an aim and not a guarantee, as Coverage explains below."
    if not n:
        return said
    tried = f"After training, it was tried on {n:,} rows. "
    if classes:
        right, usual = (round(n * figures[key]) for key in ("accuracy", "constant_accuracy"))
        tried += (
            f"Its best guess was right for {right:,}; always giving the commonest answer is right "
            f"for {usual:,}."
        )
    else:
        y, mean = (run_results.evaluations[0].rows[key][:, 0] for key in ("y", "mean"))
        ours, constant = (number(np.median(abs(y - guess))) for guess in (mean, np.median(y)))
        tried += (
            f"Its best guess{f' of {targets[0].name}' * (len(targets) > 1)} was typically off by "
            f"{ours} (the median error); always guessing the middle value is off by {constant}."
        )
    if calibration and known.multilabel:
        tried += f" The list held {multilabel.outcome(calibration)} of the rows."
    elif calibration:
        held = round(n * calibration.figures["coverage"])
        tried += f" The {'list' if classes else 'range'} held the truth for {held:,} of them."
    return [*said, tried]


def examples(run_results: RunResults) -> Table:
    """Return the first test rows: the truth, the best guess, and what was kept around it."""
    model, calibration = run_results.evaluations[0].rows, _shown(run_results)
    classes = not run_results.preprocessing.target.continuous
    if not calibration or not model:
        return Table([], [])
    rows, lines = calibration.rows, []
    for row in range(min(EXAMPLES, len(model["y"]))):
        if classes:
            cells = [answer(run_results, model[key][row]) for key in ("y", "label")]
            cells.append(listed(run_results, calibration, row))
            held = rows["covered"][row] == 1
        else:
            cells = [number(model[key][row, 0]) for key in ("y", "mean")]
            lower, upper = rows["lower"][row, 0], rows["upper"][row, 0]  # around all its pieces
            cells.append(f"{number(lower)} to {number(upper)}")
            held = lower <= model["y"][row, 0] <= upper
        lines.append([*cells, "yes" if held else "no"])
    return Table(["Truth", "Best guess", "List" if classes else "Range", "Held?"], lines)


def answer(run_results: RunResults, y: Any) -> str:
    """Return one row's class, or its labels."""
    classes = run_results.preprocessing.classes
    return str(classes[y]) if classes else multilabel.named(run_results, y)


def listed(run_results: RunResults, calibration: Result, row: int) -> str:
    """Return a test row's set of classes, likeliest first, or of labels."""
    classes, rows = run_results.preprocessing.classes or [], calibration.rows
    if not classes:
        return answer(run_results, rows["members"][row])
    names = [str(classes[place]) for place in rows["members"][row] if place >= 0]
    more = int(rows["size"][row]) - len(names)
    return ", ".join([*names, *[f"{more} more"] * (more > 0)])


def _shown(run_results: RunResults) -> Result | None:
    """Return the first calibration that was tested on the model's own test rows."""
    return next((each for each in run_results.calibrations if "input" not in each.figures), None)
