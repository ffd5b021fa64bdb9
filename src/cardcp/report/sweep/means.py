"""A sweep's means over splits and seeds, as data frames.

Beside each metric's mean stand `<metric>_sd`, its sample standard deviation, and `<metric>_runs`.
"""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from cardcp.report.metric_names import CONFIDENCE, FINDS_ERRORS, model_metrics
from cardcp.report.sweep.results import Entry, bare

MODEL = ["data", "model"]
WORST = ["worst_slab_coverage", "worst_class_coverage", "worst_decile_coverage"]
PUBLISHED = ("rmse", "rmse_sd", "nll_card", "nll_card_sd", "qice", "qice_sd", "side")
AMONG = ("", "best_class_", "worst_class_")


def model_means(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return a row for each data set and model, with any `published_` metrics."""
    own = [*model_metrics(entry.metrics for entry in entries)]
    confidence = (among + key for among in AMONG for key in CONFIDENCE)
    own = [*dict.fromkeys([*own, *FINDS_ERRORS, *confidence])]
    keys = [*own, *(f"{rival}_{key}" for rival in ("prior", "naive") for key in own)]
    runs = _runs(entries, [*keys, *(f"published_{key}" for key in PUBLISHED)])
    published = runs.filter(regex="^published_").groupby([runs.data, runs.model]).first()
    return _means(runs, MODEL, keys).join(published).reset_index()


def calibration_means(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return a row for each calibration of each model. `fell_back` counts runs."""
    by = [*MODEL, "input", "alpha", "calibration"]
    keys = ["size", "coverage", "span", "side", *WORST, "answered", "answered_error"]
    keys += ["path_coverage", "total_coverage"]
    runs = _runs(entries, [*keys, "alpha", "fell_back", "chance_low"])
    runs["guaranteed"] = runs.chance_low.notna()
    counts = runs.groupby(by).agg({"fell_back": "sum", "guaranteed": "all"})
    means = _means(runs, by, keys).join(counts.astype({"fell_back": int})).reset_index()
    means["calibrated"] = [not name.startswith("naive") for name in means.calibration]
    return means.sort_values([*by[:-1], "calibrated", "calibration"]).drop(columns="calibrated")


def _runs(entries: Sequence[Entry], keys: list[str]) -> pd.DataFrame:
    """Return a row for each entry that has test rows, with NaN for the `keys` that it lacks."""

    def metrics(entry: Entry) -> dict[str, Any]:
        found = {key: value for key, value in entry.metrics.items() if value is not None}
        if bare(entry.model) == "prior":  # it has some metrics only under f_φ's name
            found = {key.removeprefix("prior_"): value for key, value in found.items()} | found
        for key in {"size", "side"} & entry.metrics.keys():  # JSON has null for infinity
            found.setdefault(key, math.inf)
        return {key: found[key] for key in found if key in keys or key.startswith("published_")}

    tested = [entry for entry in entries if entry.metrics["n_test"]]
    labels = pd.DataFrame(tested, columns=[*Entry._fields]).drop(columns=["metrics", "run"])
    numbers = pd.DataFrame([*map(metrics, tested)], dtype=float)
    numbers = numbers.reindex(columns=[*dict.fromkeys([*keys, *numbers])])
    return labels.join(numbers.copy())  # a copy is one block, on which pandas is far quicker


def _means(runs: pd.DataFrame, by: list[str], keys: list[str]) -> pd.DataFrame:
    groups = runs.groupby(by)
    parts: list[Any] = [
        groups.size().rename("runs"),
        groups.split.unique().map(frozenset).rename("splits"),
        groups[keys].mean(),
        groups[keys].std().add_suffix("_sd"),
        groups[keys].count().add_suffix("_runs"),
    ]
    order = [key + ending for key in keys for ending in ("", "_sd", "_runs")]
    return pd.concat(parts, axis=1)[["runs", "splits", *order]]
