"""A sweep as CSV, in full precision: a row for each calibration, with its model's metrics."""

import pandas as pd

from cardcp.report.sweep.means import MODEL, calibration_means, model_means
from cardcp.report.sweep.results import Gap, SweepResults

STATES = ["failed", "missing", "skipped"]


def as_csv(found: SweepResults) -> str:
    """A model with no calibration, or with no metrics at all, has a row too."""
    calibrations, models = (
        means.drop(columns=[*means.filter(regex="^splits$|_runs$")])
        for means in (calibration_means(found.calibrations), model_means(found.evaluations))
    )
    gaps = pd.DataFrame(found.gaps, columns=[*Gap._fields])
    counts = pd.crosstab([gaps.data, gaps.model], gaps.state).reindex(columns=STATES)
    rows = calibrations.merge(counts.reset_index(), "outer", MODEL)
    rows = rows.merge(models.rename(columns={"runs": "model_runs"}), "outer", MODEL)
    rows = rows.fillna(dict.fromkeys(STATES, 0))
    rows = rows.astype(dict.fromkeys(["runs", "model_runs", "fell_back", *STATES], "Int64"))
    for key in (*MODEL, "input", "calibration"):
        rows[key] = rows[key].map(_inert, "ignore")
    return rows.rename(columns=_inert).to_csv(index=False, lineterminator="\n")


def _inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
