"""Calibrating a trained model, and judging it and its regions in one pass over the test rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from cardcp import files
from cardcp.conformal.methods import Method
from cardcp.conformal.threshold import rank
from cardcp.data.images.view import View
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import warn
from cardcp.metrics import classification, coverage, regression
from cardcp.models.base import Model
from cardcp.runs import passes, storage
from cardcp.runs.calibrators import load_calibrator, save_calibrator
from cardcp.runs.job import Job, sampling_of
from cardcp.runs.naming import input_name
from cardcp.runs.settings import CALIBRATION, SAMPLING

METRICS = {"regression": regression, "classification": classification}
DOUBTFUL, THUMBNAIL = 12, 128  # images kept for the report, and their largest side

Columns = dict[str, Tensor]
Judge = Callable[[Any, Tensor], Columns]


def assess(job: Job, model: Model, evaluation: Path | None, calibration: Path | None) -> None:
    """Write the model's figures, or a new calibration with its own, or both."""
    judges: dict[str, Judge] = {"model": _judge_of_model(job)} if evaluation else {}
    if calibration:
        x, y = job.data.calibration_rows
        prediction = passes.for_calibration(model, x, job.sampling(), job.fitter())
        calibrator = job.ranks.first(lambda: _calibrated(job.calibrator(), prediction, y))
        judges["calibration"] = _judge_of(calibrator)
    rows = _judge_test_rows(job, model, job.sampling(), judges)
    if evaluation:
        job.ranks.first(lambda: _save_evaluation(job, evaluation, rows["model"]))
    if calibration:
        job.ranks.first(
            lambda: _save_calibration(job, calibration, calibrator, rows["calibration"])
        )


def check_calibrations(job: Job, model: Model, stored: Sequence[Path], evaluation: Path) -> None:
    """Judge stored calibrations on the job's rows, each with the sampler that it was made with."""
    for folder in stored:
        method, description = load_calibrator(folder, job.catalogue)
        if description.get("rows") == job.data.fingerprint:
            warn(f"{folder.name} was calibrated on these very rows, so they are no test of it.")
        sampling, judge = sampling_of(description, job.catalogue), {"": _judge_of(method)}
        rows = _judge_test_rows(job, model, sampling, judge)[""]
        count = files.read_json(folder / "metrics.json")["n_calibration"]
        figures = _calibration_figures(job, method, description, count, rows)
        place = evaluation / "calibration" / folder.name
        job.ranks.first(partial(storage.save_result, place, figures, rows))


def _calibrated(method: Method, prediction: Any, y: Tensor) -> Method:
    method.calibrate(prediction, y)
    return method


def _judge_of_model(job: Job) -> Judge:
    if job.data.task == "regression":
        return regression.by_row
    significance = job.catalogue.cls("data", job.settings["data"]["kind"]).significance
    return partial(classification.by_row, significance=significance)


def _judge_of(method: Method) -> Judge:
    return lambda prediction, y: coverage.by_row(prediction, method.predict(prediction), y)


def _judge_test_rows(
    job: Job, model: Model, sampling: Sampling, judges: Mapping[str, Judge]
) -> dict[str, Columns]:
    x, y = job.data.test_rows
    if not len(y):
        return {name: {} for name in judges}

    def judged(prediction: Any, rows: slice) -> tuple[slice, dict[str, Columns]]:
        return rows, {name: judge(prediction, y[rows]) for name, judge in judges.items()}

    # Pieces are copied into place. Kept apart, they would pin the heap that their draws had used.
    found: dict[str, Columns] = {name: {} for name in judges}
    for rows, piece in passes.over_rows(model, x, sampling, job.fitter(), "Evaluation", judged):
        for name, columns in piece.items():
            for key, values in columns.items():
                if key not in found[name]:
                    found[name][key] = values.new_empty(len(y), *values.shape[1:])
                found[name][key][rows] = values
    features = job.data.preprocessing.features
    plotted = {"x": x[:, 0]} if [column.kind for column in features] == ["number"] else {}
    return {name: columns | plotted for name, columns in found.items()}


def _save_evaluation(job: Job, folder: Path, rows: Columns) -> None:
    """Add what the best constant scores, to show whether f_φ learned anything."""
    data, metrics = job.data, METRICS[job.data.task]
    figures: dict[str, Any] = dict.fromkeys(metrics.MAIN_FIGURES) | {"n_test": 0}
    if rows:
        seen = (data.train_rows if data.learns else data.test_rows).y
        figures |= metrics.summary(rows) | metrics.of_constant(seen, rows["y"])
    if rows and data.preprocessing.image:
        doubtful = rows["confidence"].argsort(stable=True)[:DOUBTFUL]
        view = View(3, min(THUMBNAIL, data.preprocessing.image[1]))
        rows = rows | {"doubtful": doubtful, "thumbnails": data.test_rows.x[doubtful].pixels(view)}
    storage.save_result(folder, figures | _origin(job), rows)


def _save_calibration(job: Job, folder: Path, method: Method, rows: Columns) -> None:
    """Record the sampler too, and for someone else's logits, what `load` needs to read them."""
    description = {key: job.settings[key] for key in (*CALIBRATION, *SAMPLING)} | _origin(job)
    description["rows"] = job.data.fingerprint
    if job.settings["model"]["kind"] == "logits":
        description["inputs"] = job.data.preprocessing.source
    figures = _calibration_figures(job, method, description, len(job.data.calibration_rows.y), rows)
    with files.atomic(folder) as scratch:
        save_calibrator(scratch, method, description)
        storage.save_result(scratch, figures, rows)


def _calibration_figures(
    job: Job, method: Method, asked: Mapping[str, Any], count: int, rows: Columns
) -> dict[str, Any]:
    """Takes from `rows` the projections, which are large and of no more use."""
    alpha, n, n_test = method.score.alpha, method.n_level, len(job.data.test_rows.y)
    tested = rows and method.guaranteed
    low, high = coverage.chance_range(rank(n, alpha), n, n_test) if tested else (None, None)
    figures = {
        "method": asked["method"]["kind"],
        "score": asked["score"]["kind"],
        "alpha": alpha,
        "coverage": None,
        "size": None,
        "n_calibration": count,
        "n_level": n,
        "n_test": n_test,
        "fell_back": method.fell_back is not None,
        "chance_low": low,
        "chance_high": high,
    }
    if rows:
        columns = {name: column.numpy() for name, column in rows.items()}
        figures |= coverage.summary(columns, alpha, job.data.preprocessing.classes)
        del rows["projections"]
    return figures | _origin(job)


def _origin(job: Job) -> dict[str, str]:
    return {} if (name := input_name(job)) is None else {"input": name}
