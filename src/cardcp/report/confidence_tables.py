"""The CARD paper's tables of confidence, for a run's page and for a sweep. It imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from cardcp.report.formats import PRIOR
from cardcp.report.metric_names import CONFIDENCE, FINDS_ERRORS
from cardcp.report.sweep.published import published_confidence
from cardcp.report.tables import ABSENT, Bold, Dim, Table

TABLES = {  # each one's title, measures and note
    "PIW by class, × 100": (
        ("piw_correct", "piw_incorrect", "accuracy_by_piw"),
        "PIW is how much the draws disagree about the true class. By PIW is the accuracy of the "
        "class with the narrowest one.",
    ),
    "t-test by class, %": (
        ("accuracy_rejected", "accuracy_not_rejected", "n_not_rejected", "pavpu"),
        "A row is sure if a t-test on its draws tells the top two classes apart. If sure and If "
        "unsure are accuracies. PAvPU is the share of rows that are right and sure, or wrong and "
        "unsure.",
    ),
}
PRIOR_NOTE = (
    "The last column is f_φ's accuracy. For f_φ and the default denoiser, the draws are Gaussian "
    "around the probabilities."
)
PAPER_NOTE = "The paper is Han, Zheng and Zhou (2022), whose networks and training differ."
ERRORS_NOTE = (
    "The chance that a wrong answer looks less sure than a right one. PIW is here that of the "
    "predicted class."
)

Runs = Sequence[Mapping[str, Any]]


def confidence_tables(runs: Runs, model: str, data: str = "", start: str = "") -> Iterator[Table]:
    """Yield the PIW table, the t-test table and the AUROCs, less any measure that is null.

    Args:
        runs: The metrics of one model on one data set, which are averaged.
        data: The data set's name, by which the paper's rows are found.
        start: The prefix of each table's title.
    """
    keys = dict.fromkeys(key for run in runs for key in run)
    ends = (key for key in keys if key.startswith("class_") and key.endswith("_pavpu"))
    classes = [key.removeprefix("class_").removesuffix("_pavpu") for key in ends]
    sources = {model: ""} | ({PRIOR: "prior_"} if "prior_pavpu" in keys else {})
    paper, with_prior = published_confidence(data), bool(classes) and PRIOR in sources
    for title, (measures, note) in TABLES.items():
        if not (shown := [key for key in measures if _values(runs, key)]):
            continue
        shown = ["accuracy", *shown]
        rows = [[f"All, {k}", *_cells(runs, prefix, shown), ""] for k, prefix in sources.items()]
        rows += [[*map(Dim, [f"All, {k}", *_cells([paper[k]], "", shown), ""])] for k in paper]
        for name in classes:
            prior = _cells(runs, f"prior_class_{name}_", ["accuracy"])
            rows.append([name, *_cells(runs, f"class_{name}_", shown), *prior])
        header = ["Class", *(CONFIDENCE[key].label for key in shown), *[PRIOR] * with_prior]
        note = " ".join([note, *[PRIOR_NOTE] * with_prior, *[PAPER_NOTE] * bool(paper)])
        yield Table(header, [row[: len(header)] for row in rows], start + title, notes=[note])
    if _values(runs, "auroc_t_test"):
        yield _finding_errors(runs, sources, f"{start}AUROC for finding errors")


def _finding_errors(runs: Runs, sources: Mapping[str, str], title: str) -> Table:
    """Return the table of AUROCs, with the best measure of each model in bold."""
    shown, rows = [key for key in FINDS_ERRORS if _values(runs, key)], []
    for source, prefix in sources.items():
        found = [_values(runs, prefix + key) for key in shown]
        best = max((fmean(values) for values in found if values), default=None)
        cells = ((Bold if v and fmean(v) == best else str)(_mean(v, ".4f")) for v in found)
        rows.append([source, *cells])
    header = ["", *(f"By {FINDS_ERRORS[key]}" for key in shown)]
    return Table(header, rows, title, notes=[ERRORS_NOTE])


def _cells(runs: Runs, prefix: str, keys: Sequence[str]) -> Iterator[str]:
    """Give the number of runs in brackets, if only some have a value."""
    for key in keys:
        values, share = _values(runs, prefix + key), CONFIDENCE[key].share
        form = ".2f" if share else ",.0f" if len(runs) == 1 else ",.1f"
        text = _mean([100 * value if share else value for value in values], form)
        yield f"{text} ({len(values)})" if 0 < len(values) < len(runs) else text


def _values(runs: Runs, key: str) -> list[float]:
    return [run[key] for run in runs if run.get(key) is not None]


def _mean(values: Sequence[float], form: str) -> str:
    if not values:
        return ABSENT
    return f"{fmean(values):{form}}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")
