"""Calibrating a trained model, and evaluating it and its regions in one pass over the test rows."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cardcp import files
from cardcp.conformal import chance
from cardcp.conformal.cv_plus import NEEDS_FOLDS, CVPlus
from cardcp.conformal.online import Online
from cardcp.data.images.view import View
from cardcp.data.rows import Rows, same_rows
from cardcp.errors import CardcpError, UnsuitableError, warn
from cardcp.models.base import Model
from cardcp.models.card import Card
from cardcp.prediction import RowContext, Segments
from cardcp.ranks import Ranks
from cardcp.report.worst_rows import worst_level, worst_rows
from cardcp.runs import migration, storage
from cardcp.runs.calibrators import sequence_numbers, sequence_of
from cardcp.runs.cross_fitting import outer_folds
from cardcp.runs.hidden_groups import hidden_groups
from cardcp.runs.job import CALIBRATION_ROWS, TEST_ROWS, Job
from cardcp.runs.naming import calibration_request, evaluation_folder, input_name
from cardcp.runs.pipeline import NO_CONTEXT, Pipeline
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest
from cardcp.targets.base import Columns
from cardcp.training.fitter import Fitter

UNCERTAIN, THUMBNAIL = 12, 128  # images kept for the report, and their largest side
PATHS, STEPS = 100, 50  # of the reverse process that the report plots


def check_can_calibrate(job: Job) -> None:
    """Refuse, before any training, what the calibration could not read or do."""
    _ = job.context(CALIBRATION_ROWS, job.columns), job.shift
    if not isinstance(job.calibrator(), CVPlus):
        return
    if job.settings["input"] is not None:
        raise UnsuitableError(NEEDS_FOLDS)
    keys = job.settings["data"]
    if not job.data.preprocessing.features or job.source or keys.get("time") or keys.get("weight"):
        raise UnsuitableError(
            "method=cv_plus is for tables, without data.time, data.weight or model.prior.from. "
            "Use method=cp."
        )


def assess(job: Job, model: Model, evaluation: Path | None, calibration: Path | None) -> None:
    """Write the model's metrics, or a new calibration with its own, or both."""
    pipeline = Pipeline(model, job.settings, job.registry)
    pipeline = _calibrated(job, pipeline) if calibration else pipeline
    rows, context = job.data.test_rows, _test_context(job, pipeline)
    own, covered = _test(job, pipeline, rows, context, evaluating=evaluation is not None)
    if evaluation:
        groups = hidden_groups(job) if evaluation == job.run.path else {}
        job.ranks.first(partial(_save_evaluation, job, evaluation, pipeline, own, groups))
    if calibration:
        metrics = _calibration_metrics(job, pipeline, rows, context, covered)
        job.ranks.first(partial(_forget_checks, job, calibration))
        job.ranks.first(partial(_save_calibration, job, calibration, pipeline, metrics, covered))


def check_calibrations(job: Job, model: Model, stored: Sequence[Path], evaluation: Path) -> None:
    """Evaluate stored calibrations on the job's rows, each with its own sampler."""
    for folder in sorted(stored, key=sequence_of):
        pipeline = Pipeline(model, job.settings, job.registry).with_calibration(folder)
        if same_rows((pipeline.calibration or {}).get("rows"), job.data.fingerprint):
            warn(f"{folder.name} was calibrated on these very rows, so they are no test of it.")
        _check(job, pipeline, folder, job.data.test_rows, evaluation)


def update(job: Job, model: Model, folder: Path) -> bool:
    """Evaluate an online calibration on the job's rows, and then move it forward by them.

    Returns whether it moved, which it does unless `batch=` names a batch that it has had.
    """
    pipeline = Pipeline(model, job.settings, job.registry).with_calibration(folder)
    if len(job.data.test_rows.y):
        raise CardcpError("An update tests on all its rows, then learns them. Leave out data.test.")
    method, rows, batch = pipeline.method, job.data.calibration_rows, _batch(job)
    assert isinstance(method, Online) and pipeline.calibration
    if batch is not None and (batch == pipeline.calibration.get("batch") or method.knows(batch)):
        warn(f"{folder.name} has had the batch {batch} already, so these rows are skipped.")
        return False
    _check(job, pipeline, folder, rows, evaluation_folder(job))
    pipeline.update(rows, job.fitter(), batch)
    tested = storage.load_result(folder, "")
    metrics = {**tested.metrics, **_fitted_metrics(pipeline)}
    columns = {key: torch.from_numpy(column) for key, column in tested.rows.items()}
    job.ranks.first(partial(_save_calibration, job, folder, pipeline, metrics, columns))
    return True


def _calibrated(job: Job, pipeline: Pipeline) -> Pipeline:
    method, data = job.calibrator(), job.data
    rows, groups = data.calibration_rows, data.groups
    pipeline = pipeline.calibrated(method, _description(job, pipeline.model))
    if not isinstance(method, CVPlus):
        context = job.context(CALIBRATION_ROWS, job.columns)
        return pipeline.calibrate(rows, job.fitter(), context, job.shift)
    if method.grouped:  # only the training rows' groups are known
        rows = data.train_rows
    else:
        rows = Rows(*map(torch.cat, zip(data.train_rows, rows, strict=True)))
        groups = torch.arange(len(rows.y))
    folds = outer_folds(rows, groups, method.folds, data.preprocessing, job.settings)
    pipeline = pipeline.cross_calibrate(folds, job.fitter())
    return replace(pipeline, calibration={**(pipeline.calibration or {}), "count": len(rows.y)})


def _batch(job: Job) -> str | None:
    return None if (name := job.settings.get("batch")) is None else str(name)


def _check(job: Job, pipeline: Pipeline, folder: Path, rows: Rows, evaluation: Path) -> None:
    context = _test_context(job, pipeline)
    _, covered = _test(job, pipeline, rows, context, evaluating=False)
    metrics = _calibration_metrics(job, pipeline, rows, context, covered)
    metrics["n_calibration"] = files.read_json(folder / "metrics.json")["n_calibration"]
    place = evaluation / "calibration" / folder.name
    job.ranks.first(
        lambda: storage.save_result(place, metrics | sequence_numbers(job.run.path, place), covered)
    )


def _forget_checks(job: Job, calibration: Path) -> None:
    """Those of a calibration that is being replaced say nothing of the new one."""
    for evaluation in files.folders_in(job.run.path / "evaluation"):
        files.remove_written(evaluation / "calibration" / calibration.name / "rows.safetensors")


def _test_context(job: Job, pipeline: Pipeline) -> RowContext:
    method = pipeline.method
    return job.context(TEST_ROWS, pipeline.columns, [*method.segments]) if method else NO_CONTEXT


def _test(
    job: Job, pipeline: Pipeline, tested: Rows, context: RowContext, evaluating: bool
) -> tuple[Columns, Columns]:
    """Return the columns of the model's metrics on some rows, and those of its regions'."""
    (x, y), target, significance = tested, pipeline.target, job.data.significance
    if isinstance(pipeline.method, Online):  # it notes what it predicts
        pipeline = replace(pipeline, method=deepcopy(pipeline.method))
    found: tuple[Columns, Columns] = {}, {}

    def chunks() -> Iterator[tuple[slice, Columns, Columns]]:
        for rows, prediction, region in pipeline.regions(x, job.fitter(), context, "Evaluation"):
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
    names, time = [column.name for column in features], job.settings["data"].get("time")
    times = {"time": x[:, names.index(time)].clone()} if time in names else {}
    return found[0] | plotted, found[1] | times


def _save_evaluation(
    job: Job, folder: Path, pipeline: Pipeline, rows: Columns, groups: dict[str, Any]
) -> None:
    data, target, seen = job.data, pipeline.target, _seen(job)
    metrics: dict[str, Any] = dict.fromkeys(target.main_metrics) | {"n_test": 0} | groups
    if rows:
        metrics |= target.summary(rows, seen)
        rows = rows | _reverse_process(job, pipeline, rows)
    if "confidence" in rows and data.preprocessing.image:
        uncertain = rows["confidence"].argsort(stable=True)[:UNCERTAIN]
        view = View(
            3,
            min(THUMBNAIL, data.preprocessing.image[1]),
            ranges=data.preprocessing.source.get("ranges"),
        )
        rows = rows | {
            "doubtful": uncertain,
            "thumbnails": data.test_rows.x[uncertain].pixels(view).clamp(0, 255).byte(),
        }
    rows = rows | {"seen": _stand_in(seen, target.continuous)}
    storage.save_result(folder, metrics | pipeline.model.validation_metrics | _origin(job), rows)


def _seen(job: Job) -> torch.Tensor:
    """Return the targets that a constant guess may learn from: the training rows', if any."""
    data = job.data
    if job.settings["input"] is not None and (job.run.path / "metrics.json").exists():
        rows = migration.evaluation_rows(storage.load_result(job.run.path, "").rows)
        if "seen" in rows:
            return torch.from_numpy(rows["seen"])
    parts = (data.train_rows, data.calibration_rows, data.test_rows)
    return next(rows.y for rows in parts if len(rows.y))


def _stand_in(y: torch.Tensor, continuous: bool) -> torch.Tensor:
    """Return targets with the same mean and median, or with the same commonest answer."""
    if continuous:
        middle = torch.from_numpy(np.median(y.numpy(), 0))
        return torch.stack([middle, middle, 3 * y.mean(0) - 2 * middle])
    answers, counts = y.unique(dim=0, return_counts=True)
    return answers[counts.argmax(), None]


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
    rows, name = job.data.calibration_rows, job.settings["name"]
    description |= {"rows": job.data.fingerprint, "batch": _batch(job), "count": len(rows.y)}
    description |= {"named": name is not None, "request": digest(calibration_request(job), 16)}
    description["columns"] = vars(job.columns)
    if job.settings["model"]["kind"] == "logits":
        description["inputs"] = model.preprocessing.source
    return description


def _save_calibration(
    job: Job, folder: Path, pipeline: Pipeline, metrics: dict[str, Any], rows: Columns
) -> None:
    with files.atomic(folder) as scratch:
        pipeline.save_calibration(scratch)
        storage.save_result(
            scratch, metrics | sequence_numbers(job.run.path, folder, scratch), rows
        )


def _calibration_metrics(
    job: Job, pipeline: Pipeline, tested: Rows, context: RowContext, rows: Columns
) -> dict[str, Any]:
    """Takes from `rows` the projections, which are large and of no more use."""
    method, asked, known = pipeline.method, pipeline.calibration, job.data.preprocessing
    assert method and asked
    metrics = {
        "method": asked["method"]["kind"],
        "score": asked["score"]["kind"],
        "alpha": method.score.alpha,
        "coverage": None,
        "size": None,
        "n_calibration": asked.get("count"),
        "n_level": method.n_level,
        "n_test": len(tested.y),
        "fell_back": method.fell_back is not None,
        "chance_low": None,
        "chance_high": None,
    }
    shift = asked["method"].get("shift") if method.shift_state else None
    further = vars(pipeline.columns) | {
        "shift": shift and Path(shift).name,
        "named": asked.get("named"),
        "calibrated_on": asked.get("input"),
        "n_effective": chance.effective_size(method, context.segments),
    }
    metrics |= {key: value for key, value in further.items() if value} | _fitted_metrics(pipeline)
    if not rows:
        return metrics | _origin(job)
    if method.guaranteed and not metrics.get("n_updated"):
        ends = chance.covered_count(metrics).ppf([0.025, 0.975]) / len(tested.y)
        metrics["chance_low"], metrics["chance_high"] = ends.tolist()
    columns = {name: column.numpy() for name, column in rows.items()}
    metrics |= known.target.coverage_summary(columns, method.score.alpha)
    del rows["projections"]
    if known.features:
        metrics |= worst_rows(known.features, tested.x.numpy(), columns["covered"])
        metrics |= worst_level(
            known.features, tested.x.numpy(), columns["covered"], method.score.alpha
        )
    if context.segments is not None:
        metrics |= _by_segment(context.segments, rows)
    return metrics | _origin(job)


def _fitted_metrics(pipeline: Pipeline) -> dict[str, Any]:
    fitted = pipeline.method.fitted() if pipeline.method else {}
    return {
        k: fitted[k] for k in ("effective_rows", "n_updated", "running_coverage") if k in fitted
    }


def _by_segment(segments: Segments, rows: Columns) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, members in segments.members().items():
        found[f"n_segment_{name}"] = len(members)
        found[f"coverage_segment_{name}"] = rows["covered"][members].double().mean().item()
        found[f"size_segment_{name}"] = rows["size"][members].mean().item()
    return found


def _origin(job: Job) -> dict[str, str]:
    return {} if (name := input_name(job)) is None else {"input": name}
