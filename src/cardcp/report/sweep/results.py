"""The results of many runs, as they were found in their folders."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

OWN_FILES = ("table", "folder", "logits", "series")


class Entry(NamedTuple):
    """One `metrics.json`. Entries that differ only in split and seed share their labels.

    Attributes:
        metrics: Its content, and under `published_` the paper's, if that had the same protocol.
        calibration: Its name, or "" if the metrics are the model's.
        input: The file of other rows that a calibration was made on, or "".
        run: The folder, if the metrics are a run's main ones.
    """

    data: str
    model: str
    split: int
    metrics: Mapping[str, Any]
    calibration: str = ""
    input: str = ""
    run: Path | None = None


class Gap(NamedTuple):
    """A job or run that left no metrics. Its `state` is `failed`, `missing` or `skipped`."""

    data: str
    model: str
    state: str
    job: str
    reason: str


class SweepResults(NamedTuple):
    """All that was found under a folder. `problems` are sentences on files that were left out."""

    calibrations: list[Entry]
    evaluations: list[Entry]
    gaps: list[Gap]
    problems: list[str]


def data_label(config: Mapping[str, Any]) -> str:
    """Return what to call a run's data. A user's own goes by the name of its file or folder."""
    data = config["data"]
    if data["kind"] not in OWN_FILES:
        return data["kind"]
    return PurePath(data.get("path") or "").stem or str(data.get("name") or data["kind"])


def bare(label: str) -> str:
    """Return a data set's or a model's name, without the keys that tell its runs apart."""
    return label.partition(" ")[0]


def by_cause(jobs: Iterable[tuple[str, str, str]]) -> list[tuple[str, str, list[str]]]:
    """Group jobs, given as (state, reason, name), so that a reason is told once.

    Reasons for skipping that differ only in their first number, such as a split's, count as one.
    """
    groups: dict[tuple[str, str], tuple[str, str, list[str]]] = {}
    for state, reason, name in jobs:
        cause = re.sub(r"\d+", "", reason, count=1) if state == "skipped" else reason
        groups.setdefault((state, cause), (state, reason, []))[2].append(name)
    return sorted(groups.values(), key=lambda group: group[0])
