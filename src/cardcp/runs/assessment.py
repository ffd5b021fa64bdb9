"""Calibrating a trained model, and judging it and its regions in one pass over the test rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from cardcp import files
from cardcp.conformal.methods import Method
from cardcp.conformal.threshold import rank
from cardcp.data.images.view import View
from cardcp.errors import warn
from cardcp.metrics import coverage
from cardcp.models.base import Model
from cardcp.models.card import Card
from cardcp.ranks import Ranks
from cardcp.runs import storage
from cardcp.runs.calibrators import load_calibrator, save_calibrator
from cardcp.runs.job import Job
from cardcp.runs.naming import input_name
from cardcp.runs.pipeline import Pipeline
from cardcp.runs.settings import CALIBRATION, SAMPLING
from cardcp.targets.base import Columns
from cardcp.training.fitter import Fitter

DOUBTFUL, THUMBNAIL = 12, 128  # images kept for the report, and their largest side
PATHS, STEPS = 100, 50  # of the reverse process that the report plots


def assess(job: Job, model: Model, evaluation: Path | None, calibration: Path | None) -> None:
    """Write the model's metrics, or a new calibration with its own, or both."""
    pipeline = Pipeline(model, job.settings, job.catalogue)
    if calibration:
        rows = job.data.calibration_rows
        pipeline = pipeline.calibrate(
            job.calibrator(), rows, _description(job, model), job.fitter()
        )
    own, covered = _test(job, pipeline, evaluating=evaluation is not None)
    if evaluation:
        job.ranks.first(partial(_save_evaluation, job, evaluation, pipeline, own))
    if calibration:
        job.ranks.first(partial(_save_calibration, job, calibration, pipeline, covered))


def check_calibrations(job: Job, model: Model, stored: Sequence[Path], evaluation: Path) -> None:
    """Judge stored calibrations on the job's rows, each with the sampler that it was made with."""
    for folder in stored:
        method, description = load_calibrator(folder, job.catalogue)
        if description.get("rows") == job.data.fingerprint:
            warn(f"{folder.name} was calibrated on these very rows, so they are no test of it.")
        pipeline = Pipeline(model, job.settings, job.catalogue).calibrated(method, description)
        _, rows = _test(job, pipeline, evaluating=False)
        count = files.read_json(folder / "metrics.json")["n_calibration"]
        figures = _calibration_figures(job, method, description, count, rows)
        place = evaluation / "calibration" / folder.name
        job.ranks.first(partial(storage.save_result, place, figures, rows))


def _test(job: Job, pipeline: Pipeline, evaluating: bool) -> tuple[Columns, Columns]:
    """Return the columns of the model's metrics on the test rows, and those of its regions'."""
    (x, y), target = job.data.test_rows, pipeline.target
    found: tuple[Columns, Columns] = {}, {}

    def chunks() -> Iterator[tuple[slice, Columns, Columns]]:
        for rows, prediction in pipeline.predictions(x, job.fitter(), "Evaluation"):
            region, significance = pipeline.region(prediction), job.data.significance
            own = target.by_row(prediction, y[rows], significance) if evaluating else {}
            covered = {} if region is None else target.covered_by_row(prediction, region, y[rows])
            yield rows, own, covered

    if not len(y):
        return found
    # Chunks are copied into place. Kept apart, they would pin the heap that their draws had used.
    for rows, *parts in job.ranks.gathered(chunks()):
        for whole, part in zip(found, parts, strict=True):
            for key, values in part.items():
                if key not in whole:
                    whole[key] = values.new_empty(len(y), *values.shape[1:])
                whole[key][rows] = values
    features = job.data.preprocessing.features
    plotted = {"x": x[:, 0]} if [column.kind for column in features] == ["number"] else {}
    return found[0] | plotted, found[1] | plotted


def _save_evaluation(job: Job, folder: Path, pipeline: Pipeline, rows: Columns) -> None:
    data, target = job.data, pipeline.target
    figures: dict[str, Any] = dict.fromkeys(target.main_metrics) | {"n_test": 0}
    if rows:
        figures |= target.summary(rows, (data.train_rows if data.learns else data.test_rows).y)
        rows = rows | _reverse_process(job, pipeline, rows)
    if rows and data.preprocessing.image:
        doubtful = rows["confidence"].argsort(stable=True)[:DOUBTFUL]
        view = View(
            3,
            min(THUMBNAIL, data.preprocessing.image[1]),
            ranges=data.preprocessing.source.get("ranges"),
        )
        rows = rows | {
            "doubtful": doubtful,
            "thumbnails": data.test_rows.x[doubtful].pixels(view).clamp(0, 255).byte(),
        }
    storage.save_result(folder, figures | pipeline.model.validation_metrics | _origin(job), rows)


def _reverse_process(job: Job, pipeline: Pipeline, rows: Columns) -> Columns:
    """Return paths, (draws, steps), of one output of an uncertain row."""
    if not isinstance(pipeline.model, Card):
        return {}
    spread = -rows["confidence"] if "confidence" in rows else (rows["upper"] - rows["lower"])[:, 0]
    row = spread.argsort(stable=True)[[len(spread) * 19 // 20]]
    alone = Fitter(replace(job.hardware, ranks=Ranks(local=job.ranks.local)))
    (_, x), sampling = next(pipeline.chunks(job.data.test_rows.x[row], alone)), pipeline.sampling
    paths = pipeline.model.trajectory(x, replace(sampling, n_samples=PATHS))[0]
    steps = torch.linspace(0, paths.shape[1] - 1, STEPS + 1).round().long().unique()
    output = pipeline.target.plotted_output(rows, int(row))
    where = {"path_steps": steps, "path_row": row, "path_output": torch.tensor([output])}
    return {"paths": paths[:, steps, output], **where}


def _description(job: Job, model: Model) -> dict[str, Any]:
    """Record the sampler too, and for someone else's logits, what `load` needs to read them."""
    description = {key: job.settings[key] for key in (*CALIBRATION, *SAMPLING)} | _origin(job)
    description["rows"] = job.data.fingerprint
    if job.settings["model"]["kind"] == "logits":
        description["inputs"] = model.preprocessing.source
    return description


def _save_calibration(job: Job, folder: Path, pipeline: Pipeline, rows: Columns) -> None:
    method, description = pipeline.method, pipeline.calibration
    assert method and description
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
        figures |= job.data.preprocessing.target.coverage_summary(columns, alpha)
        del rows["projections"]
    return figures | _origin(job)


def _origin(job: Job) -> dict[str, str]:
    return {} if (name := input_name(job)) is None else {"input": name}
