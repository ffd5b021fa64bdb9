"""From the columns of the test rows to the metrics of a model or a calibration, and their files."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cardcp import files
from cardcp.conformal import chance
from cardcp.conformal.abstain import Abstain
from cardcp.data.images.collections import Images
from cardcp.data.images.view import View
from cardcp.data.rows import Rows
from cardcp.metrics.own import checked_metrics, measured
from cardcp.prediction import RowContext, Segments
from cardcp.report.worst_rows import worst_level, worst_rows
from cardcp.runs import migration, storage
from cardcp.runs.calibrators import sequence_numbers
from cardcp.runs.job import Job
from cardcp.runs.naming import input_name
from cardcp.runs.predictor import Predictor
from cardcp.targets.base import Columns

UNCERTAIN, THUMBNAIL = 12, 128  # images kept for the report, and their largest side


def own_metrics(job: Job) -> dict[str, Any]:
    """Make the user's metrics, and try them on made-up rows, so that a fault shows at once."""
    if not (asked := job.settings.get("metrics")):
        return {}
    target = job.data.preprocessing.target
    metrics = checked_metrics(job.registry.instantiate(asked))
    y = _some_targets(job)
    point = y.double() if target.continuous else torch.full((len(y), target.outputs), 0.5).double()
    with warnings.catch_warnings(action="ignore"):
        measured(metrics, point[:100], y[:100] if target.continuous else y[:100].long())
    return metrics


def save_evaluation(
    job: Job,
    folder: Path,
    predictor: Predictor,
    rows: Columns,
    extra: Columns,
    groups: dict[str, Any],
) -> None:
    known, target, seen = job.data.preprocessing, predictor.target, _baseline_targets(job)
    metrics: dict[str, Any] = dict.fromkeys(target.main_metrics) | {"n_test": 0} | groups
    if rows:
        metrics |= target.summary(rows, seen)
        if "point" in rows:
            y = rows["y"] if target.continuous else rows["y"].long()
            whole = ~y.reshape(len(y), -1).isnan().any(1)  # a horizon may have gaps
            whole |= ~whole.any()
            metrics |= measured(own_metrics(job), rows.pop("point")[whole], y[whole])
        rows = rows | extra
    if "confidence" in rows and known.image and isinstance(images := job.data.test_rows.x, Images):
        uncertain = rows["confidence"].argsort(stable=True)[:UNCERTAIN]
        view = View(3, min(THUMBNAIL, known.image[1]), ranges=known.source.get("ranges"))
        thumbnails = images[uncertain].pixels(view).clamp(0, 255).byte()
        rows = rows | {"doubtful": uncertain, "thumbnails": thumbnails}
    rows = rows | {"seen": _condensed(seen, target.continuous)}
    storage.save_result(folder, metrics | predictor.model.validation_metrics | origin(job), rows)


def _baseline_targets(job: Job) -> torch.Tensor:
    """Return the targets that a constant baseline is fitted to: the training rows', if any."""
    if job.settings["input"] is not None and (job.run.path / "metrics.json").exists():
        rows = migration.evaluation_rows(storage.load_result(job.run.path, "").rows)
        if "seen" in rows:
            return torch.from_numpy(rows["seen"])
    return _some_targets(job)


def _some_targets(job: Job) -> Tensor:
    parts = (job.data.train_rows, job.data.calibration_rows, job.data.test_rows)
    return next(rows.y for rows in parts if len(rows.y))


def _condensed(y: torch.Tensor, continuous: bool) -> torch.Tensor:
    """Return three targets with the same mean and median, or the commonest class, to store."""
    if continuous:
        middle = torch.from_numpy(np.median(y.numpy(), 0))
        return torch.stack([middle, middle, 3 * y.mean(0) - 2 * middle])
    answers, counts = y.unique(dim=0, return_counts=True)
    return answers[counts.argmax(), None]


def save_calibration(
    job: Job, folder: Path, predictor: Predictor, metrics: dict[str, Any], rows: Columns
) -> None:
    with files.atomic(folder) as scratch:
        predictor.write_calibration(scratch)
        numbers = sequence_numbers(job.run.path, folder, scratch)
        storage.save_result(scratch, metrics | numbers, rows)


def calibration_metrics(
    job: Job, predictor: Predictor, tested: Rows, context: RowContext, rows: Columns
) -> dict[str, Any]:
    """Return a calibration's metrics. This removes the large column `projections` from `rows`."""
    method, asked, known = predictor.method, predictor.calibration, job.data.preprocessing
    assert method
    metrics = {
        "method": asked["method"]["kind"],
        "score": asked["score"]["kind"],
        "alpha": method.score.alpha,
        "coverage": None,
        "size": None,
        "n_calibration": asked.get("count"),
        "n_level": method.n_level,
        "n_test": len(rows.get("covered", ())),
        "fell_back": method.fell_back is not None,
        "chance_low": None,
        "chance_high": None,
    }
    shift = asked["method"].get("shift") if method.shift_state else None
    further = vars(predictor.columns) | {
        "shift": shift and Path(shift).name,
        "delta": method.delta if isinstance(method, Abstain) else None,
        "periods": asked.get("periods"),
        "named": asked.get("named"),
        "calibrated_on": asked.get("input"),
        "n_effective": chance.effective_size(method, context.segments),
    }
    metrics |= {key: value for key, value in further.items() if value} | fitted_metrics(predictor)
    if not rows:
        return metrics | origin(job)
    if method.guaranteed and not metrics.get("n_updated"):
        ends = chance.covered_count(metrics).ppf([0.025, 0.975]) / metrics["n_test"]
        metrics["chance_low"], metrics["chance_high"] = ends.tolist()
    columns = {name: column.numpy() for name, column in rows.items()}
    metrics |= known.target.coverage_summary(columns, method.score.alpha)
    rows.pop("projections", None)
    if known.features and isinstance(tested.x, Tensor):
        x, covered = tested.x.numpy(), columns["covered"]
        metrics |= worst_rows(known.features, x, covered)
        metrics |= worst_level(known.features, x, covered, method.score.alpha)
    if context.segments is not None:
        metrics |= _by_segment(context.segments, rows)
    return metrics | origin(job)


def fitted_metrics(predictor: Predictor) -> dict[str, Any]:
    fitted = predictor.method.fitted() if predictor.method else {}
    shown = ("effective_rows", "n_updated", "running_coverage")
    return {key: fitted[key] for key in shown if key in fitted}


def _by_segment(segments: Segments, rows: Columns) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, members in segments.members().items():
        found[f"n_segment_{name}"] = len(members)
        found[f"coverage_segment_{name}"] = rows["covered"][members].double().mean().item()
        found[f"size_segment_{name}"] = rows["size"][members].mean().item()
    return found


def origin(job: Job) -> dict[str, str]:
    return {} if (name := input_name(job)) is None else {"input": name}
