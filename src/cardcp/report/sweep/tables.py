"""All the tables of a sweep, in order: models, calibrations, and the jobs that left no metrics."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import pandas as pd

from cardcp.report.confidence_tables import confidence_tables
from cardcp.report.formats import PRIOR
from cardcp.report.metric_names import Metric, model_metrics
from cardcp.report.sweep.means import MODEL, calibration_means, model_means
from cardcp.report.sweep.results import Entry, Gap, SweepResults, bare, by_cause
from cardcp.report.tables import ABSENT, Bold, Dim, Table

LEGEND = (
    "Mean ± sd over splits and seeds, with the number of runs in brackets where it is lower. The "
    "best is in bold; for sizes, the best of the methods that guarantee coverage. † marks a result "
    "that lacks some of the splits, and so is never in bold. For regression, f_φ is evaluated "
    "beyond its RMSE as a Gaussian of one width."
)
PAPER_LEGEND = (
    "The paper is Han, Zheng and Zhou (2022). Its metrics are shown only beside runs with its "
    "splits, training rows and number of draws; they are means over all of its splits."
)
JOINT_NOTE = (
    "The side is the mean volume^(1/d). Published: the best method of Braun, Berta, Jordan and "
    "Bach (2025), over ten splits of their own. They train on 70% of the rows, and stop early on "
    "another 10%."
)
WITH_PRIOR = ("card", "card_paper")

Row = Any  # a row of `model_means` or `calibration_means`, as a dict


def tables(found: SweepResults) -> list[Table]:
    models, calibrations = model_means(found.evaluations), calibration_means(found.calibrations)
    metrics = model_metrics(entry.metrics for entry in found.evaluations)
    sides = {e.data: e.metrics.get("published_side") for e in found.evaluations}
    return [
        *(_metric_table(k, metric, models) for k, metric in metrics.items() if models[k].count()),
        *_confidence_tables(found.evaluations),
        *(
            _calibration_table(some.to_dict("records"), sides.get(some.data.iloc[0]))
            for _, some in calibrations.groupby([*MODEL, "input", "alpha"])
        ),
        *_gap_tables(found.gaps),
    ]


def legend(found: SweepResults) -> list[str]:
    keys = {"published_rmse", "published_accuracy"}
    cited = any(entry.metrics.keys() & keys for entry in found.evaluations)
    return [LEGEND] * bool(found.evaluations) + [PAPER_LEGEND] * cited


def _metric_table(key: str, metric: Metric, models: pd.DataFrame) -> Table:
    """Data × model. As in the paper, the baselines come first, and each CARD follows its f_φ."""
    models, columns = models[models[key].notna()], {}
    for model in models.model[models[f"naive_{key}"].notna()][:1]:
        columns["seasonal naive"] = model, f"naive_{key}"
    cards = {model for model in models.model if bare(model) in WITH_PRIOR}
    for model in sorted({*models.model}, key=lambda model: (model in cards, model)):
        if model in cards and models[f"prior_{key}"][models.model == model].count():
            columns[PRIOR if len(cards) == 1 else f"{PRIOR} of {model}"] = model, f"prior_{key}"
        columns[model] = model, key
    rows = []
    for data, some in models.groupby("data"):
        by_model: dict[Any, Row] = {row["model"]: row for row in some.to_dict("records")}
        cells = [(by_model.get(model, {}), name) for model, name in columns.values()]
        splits, runs = frozenset().union(*some.splits), some[f"{key}_runs"].max()
        texts = [_mean(row, name, metric.share, runs=runs, splits=splits) for row, name in cells]
        losses = [
            metric.loss(row[name]) if metric.loss and row.get("splits") == splits else math.nan
            for row, name in cells
        ]
        rows.append([str(data), str(runs), *_best_in_bold(texts, losses)])
        paper = [Dim(_written(row, f"published_{name}", metric.share, "g")) for row, name in cells]
        if any(paper):
            rows.append([Dim("  paper"), Dim(f"{some.published_runs.max():g}"), *paper])
    title = metric.label + ", %" * metric.share + f": {metric.meaning}" * bool(metric.meaning)
    return Table(["data", "runs", *columns], rows, title)


def _confidence_tables(entries: Sequence[Entry]) -> Iterator[Table]:
    for data, model in sorted({(e.data, e.model) for e in entries}):
        runs = [e.metrics for e in entries if (e.data, e.model) == (data, model)]
        tested = [metrics for metrics in runs if metrics["n_test"]]
        yield from confidence_tables(tested, bare(model), bare(data), f"{data}, model {model}: ")


def _calibration_table(lines: list[Row], published_side: float | None) -> Table:
    """The NCP paper's table, with coverage beside every size."""
    first, splits = lines[0], frozenset().union(*(line["splits"] for line in lines))
    size = "side" if (joint := pd.notna(first["side"])) else "size"
    group = "class" if pd.notna(first["worst_class_coverage"]) else "decile"
    sizes = _best_in_bold(
        [_mean(line, size, splits=splits) for line in lines],
        [x[size] if x["guaranteed"] and x["splits"] == splits else math.nan for x in lines],
    )
    rows = [
        [
            line["calibration"],
            shown,
            _mean(line, "coverage", True, 1),
            *(_mean(line, f"worst_{by}_coverage", True, 1) for by in ("slab", group)),
            str(line["runs"]),
            str(line["fell_back"] or ""),
        ]
        for line, shown in zip(lines, sizes, strict=True)
    ]
    if cited := bool(published_side) and first["alpha"] == 0.1:
        rows.append([*map(Dim, ["  published", f"{published_side:.2f}", "", "", "", "10", ""])])
    title = f"{first['data']}, model {first['model']}, target {100 * (1 - first['alpha']):g}%"
    title += f", calibrated on {first['input']}" if first["input"] else ""
    header = ["", size, "coverage, %", "worst slab", f"worst {group}", "runs", "fell back"]
    if any(pd.notna(line["answered"]) for line in lines):
        header += ["answered, %", "their error, %"]
        for row, line in zip(rows, lines, strict=True):
            row += [_mean(line, key, True, 1) for key in ("answered", "answered_error")]
    if pd.notna(first["path_coverage"]):
        header[2:5] = ["a step, %", "the path, %", "the total, %"]
        for row, line in zip(rows, lines, strict=True):
            row[3:5] = [_mean(line, f"{key}_coverage", True, 1) for key in ("path", "total")]
    return Table(header, rows, "Joint regions: " * joint + title, notes=[JOINT_NOTE] * cited)


def _gap_tables(gaps: Sequence[Gap]) -> Iterator[Table]:
    """Yield a table for each state. Jobs that were skipped for one reason share a row."""
    causes = by_cause((gap.state, gap.reason, gap.job) for gap in gaps)
    for state, some in groupby(causes, lambda cause: cause[0]):
        rows = []
        for _, reason, jobs in some:
            if state == "skipped" and len(jobs) > 1:
                jobs = [f"{jobs[0]}, and {len(jobs) - 1} more"]
            rows += [[job, "The same." if i else reason] for i, job in enumerate(jobs)]
        count = sum(gap.state == state for gap in gaps)
        yield Table(["job", "why"], rows, f"{state.capitalize()}: {count}", (0, 1))


def _best_in_bold(texts: list[str], losses: list[float]) -> list[str]:
    """Put the text of least loss in bold, if at least two losses are not NaN."""
    rivals = [loss for loss in losses if not math.isnan(loss)]
    best = min(rivals) if len(rivals) > 1 else math.inf
    return [
        Bold(t) if loss == best < math.inf else t for t, loss in zip(texts, losses, strict=True)
    ]


def _mean(
    row: Row,
    key: str,
    share: bool = False,
    decimals: int | None = None,
    runs: int = 0,
    splits: frozenset[int] | None = None,
) -> str:
    """Write mean ± sd: by default a share in percent to two decimals, and others to four digits.

    It is marked if it has fewer than `runs` runs, or not all the `splits`.
    """
    if pd.isna(value := row.get(key)):
        return ABSENT
    if decimals is None:
        size = math.floor(math.log10(min(abs(value), 1e9) or 1))
        decimals = 2 if share else max(0, 3 - size)
    form = ".3g" if decimals > 8 or abs(value) >= 1e9 else f",.{decimals}f"
    text = _written(row, key, share, form)
    text += f" ({count})" if (count := row.get(f"{key}_runs", runs)) < runs else ""
    return text.replace("inf", "∞") + "†" * (splits is not None and row["splits"] != splits)


def _written(row: Row, key: str, share: bool, form: str) -> str:
    parts = (part for part in (row.get(key), row.get(f"{key}_sd")) if pd.notna(part))
    return " ± ".join(format(100 * part if share else part, form) for part in parts)
