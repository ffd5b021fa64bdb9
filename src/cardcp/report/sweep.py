"""Many runs' calibrations gathered into one table, with coverage beside every size."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any


@dataclass(frozen=True)
class Entry:
    """One calibration of one run. Entries that differ only in split and seed share their labels."""

    data: str
    model: str
    calibration: str
    figures: Mapping[str, Any]


@dataclass(frozen=True)
class Line:
    """Means over runs, and sample standard deviations. `fell_back` counts runs."""

    data: str
    model: str
    alpha: float
    calibration: str
    runs: int
    size: float | None
    size_sd: float | None
    coverage: float | None
    coverage_sd: float | None
    span: float | None
    worst_slab_coverage: float | None
    worst_class_coverage: float | None
    worst_decile_coverage: float | None
    fell_back: int


def data_label(config: Mapping[str, Any]) -> str:
    """Return what to call a run's data. Saved logits go by the name of their file."""
    data = config["data"]
    if data["kind"] != "logits":
        return data["kind"]
    return PurePath(data["path"]).stem if data["path"] else str(data["name"])


def gather(entries: Iterable[Entry]) -> list[Line]:
    groups = defaultdict(list)
    for entry in entries:
        if entry.figures["n_test"]:
            key = entry.data, entry.model, entry.figures["alpha"], entry.calibration
            size = entry.figures["size"]
            groups[key].append({**entry.figures, "size": math.inf if size is None else size})
    lines = []
    for key, runs in sorted(groups.items(), key=lambda item: _order(*item[0])):
        size, coverage = _mean_and_sd(runs, "size"), _mean_and_sd(runs, "coverage")
        names = ("span", "worst_slab_coverage", "worst_class_coverage", "worst_decile_coverage")
        span, slab, by_class, decile = (_mean_and_sd(runs, name)[0] for name in names)
        fell_back = sum(run["fell_back"] for run in runs)
        lines.append(
            Line(*key, len(runs), *size, *coverage, span, slab, by_class, decile, fell_back)
        )
    return lines


def as_csv(lines: Iterable[Line]) -> str:
    """Text that a spreadsheet would run as a formula is marked as text, by an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in fields(Line))
    for line in lines:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
            for cell in asdict(line).values()
        )
    return text.getvalue()


def _mean_and_sd(runs: list[dict[str, Any]], name: str) -> tuple[float | None, float | None]:
    values = [run[name] for run in runs if run.get(name) is not None]
    mean = fmean(values) if values else None
    return mean, stdev(values) if len(values) > 1 and mean != math.inf else None


def _order(data: str, model: str, alpha: float, calibration: str) -> tuple[Any, ...]:
    return data, model, alpha, not calibration.startswith("naive"), calibration
