"""Calibrating a trained model, and evaluating it and its regions in one pass over the test rows."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cardcp import files
from cardcp.batch import Batch
from cardcp.conformal.cv_plus import NEEDS_FOLDS, CVPlus
from cardcp.conformal.online import Online
from cardcp.data import cache
from cardcp.data.base import Part
from cardcp.data.rows import Rows, same_rows
from cardcp.errors import CardcpError, UnsuitableError, warn
from cardcp.models.card import Card
from cardcp.prediction import RowContext
from cardcp.runs import results, storage
from cardcp.runs.calibrators import sequence_numbers, sequence_of
from cardcp.runs.cross_fitting import cross_calibrate
from cardcp.runs.hidden_groups import hidden_groups
from cardcp.runs.job import CALIBRATION_ROWS, TEST_ROWS, Job
from cardcp.runs.naming import calibration_request, evaluation_folder
from cardcp.runs.novelty import Novel
from cardcp.runs.opening import predictor_of, with_calibration
from cardcp.runs.predictor import NO_CONTEXT, Predictor
from cardcp.runs.rolling import allow_for_drift
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest
from cardcp.runs.watch import Watch
from cardcp.targets.base import Columns

PATHS, STEPS = 100, 50  # of the reverse process that the report plots


def stored_predictor(job: Job) -> Predictor:
    """Load the run's model, with the job's sampler and no calibration."""
    model = storage.load_model(job.run.model, job.registry)
    predictor = predictor_of(model, job.settings, job.registry)
    return predictor.replaced(ranks=job.ranks, progress=job.request.progress)


def check_can_calibrate(job: Job) -> None:
    """Refuse, before any training, what the calibration could not read or do."""
    _ = job.context(CALIBRATION_ROWS, job.columns), job.shift
    if not isinstance(job.calibrator(), CVPlus):
        return
    if job.settings["input"] is not None:
        raise UnsuitableError(NEEDS_FOLDS)
    keys = job.settings["data"]
    weighted = job.data.weights is not None or keys.get("weight")
    if not job.data.preprocessing.features or job.source or keys.get("time") or weighted:
        raise UnsuitableError(
            "method=cv_plus is for tables, without data.time, data.weight or model.prior.from. "
            "Use method=cp."
        )


def assess(job: Job, stored: Predictor, evaluation: Path | None, calibration: Path | None) -> None:
    """Write the model's metrics to the folder `evaluation`, a new `calibration`, or both."""
    predictor, first = _calibrated(job, stored) if calibration else stored, job.ranks.first
    rows, context = job.data.test_rows, _test_context(job, predictor)
    own, covered, extra = _test(job, predictor, "test", context, evaluating=evaluation is not None)
    if evaluation:
        groups = hidden_groups(job) if evaluation == job.run.path else {}
        first(partial(results.save_evaluation, job, evaluation, predictor, own, extra, groups))
    if calibration:
        metrics = results.calibration_metrics(job, predictor, rows, context, covered)
        first(partial(_remove_evaluations, job, calibration))
        first(partial(results.save_calibration, job, calibration, predictor, metrics, covered))


def check_calibrations(job: Job, stored: Predictor, folders: list[Path], evaluation: Path) -> None:
    """Evaluate stored calibrations on the job's rows, each with its own sampler."""
    rows = job.data.test_rows
    for folder in sorted(folders, key=sequence_of):
        predictor = with_calibration(stored, folder, job.registry)
        unseen = predictor.method.unseen(rows.x) if predictor.method else None
        job.data.test_rows = rows.take(unseen) if unseen is not None and unseen.any() else rows
        is_same = same_rows(predictor.calibration.get("rows"), job.data.fingerprint)
        if is_same if unseen is None else not unseen.any():
            warn(f"{folder.name} was calibrated on these very rows, so they are no test of it.")
        _evaluate_calibration(job, predictor, folder, "test", evaluation)


def update(job: Job, folder: Path) -> bool:
    """Evaluate an online calibration on the job's rows, and then update it with them.

    Returns False, and does neither, if it has already learned from these rows or this `batch=`.
    """
    predictor = with_calibration(stored_predictor(job), folder, job.registry)
    if len(job.data.test_rows.y):
        raise CardcpError("An update tests on all its rows, then learns them. Leave out data.test.")
    method, batch = predictor.method, _batch_name(job)
    assert isinstance(method, Online)
    if batch is not None and (batch == predictor.calibration.get("batch") or method.knows(batch)):
        warn(f"{folder.name} has had the batch {batch} already, so these rows are skipped.")
        return False
    rows = job.data.calibration_rows
    if not (is_new := method.unlearned(rows.x)).any():
        warn(f"{folder.name} has learned from all these values already, so they are skipped.")
        return False
    job.data.calibration_rows = rows if is_new.all() else rows.take(is_new)
    _evaluate_calibration(job, predictor, folder, "calibration", evaluation_folder(job))
    predictor.update(_batches(job, predictor, "calibration"), batch)
    tested = storage.load_result(folder, "")
    metrics = {**tested.metrics, **results.fitted_metrics(predictor)}
    columns = {key: torch.from_numpy(column) for key, column in tested.rows.items()}
    job.ranks.first(partial(results.save_calibration, job, folder, predictor, metrics, columns))
    return True


def _batches(job: Job, predictor: Predictor, part: Part) -> Any:
    size = predictor.batch_size(len(job.data.part_rows(part).y))
    return predictor.place(job.hardware.device).model.batches(job.data, part, size)


def _whole_part(job: Job, part: Part) -> Batch:
    """Return all of a part's raw rows at once, for the methods that need a whole table."""
    return job.data.feature_cache.whole(job.data.predict_dataloader(part))


def _calibrated(job: Job, predictor: Predictor) -> Predictor:
    method, data = job.calibrator(), job.data
    predictor = predictor.replaced(method=method, calibration=_description(job, predictor))
    if not isinstance(method, CVPlus):
        wanted = data.preprocessing.features and (data.rows_in_memory or job.shift is not None)
        table = _whole_part(job, "calibration").x if wanted else None
        context = job.context(CALIBRATION_ROWS, job.columns)
        predictor.fit_method(_batches(job, predictor, "calibration"), context, table, job.shift)
        allow_for_drift(job, predictor)
        return predictor
    training = _whole_part(job, "train")
    rows, groups = Rows(*training[:2]), training.group if data.brings_groups else data.groups
    if not method.grouped:  # add the calibration rows. With groups, theirs would be unknown
        more = [_whole_part(job, "calibration")[:2]] if len(data.calibration_rows.y) else []
        rows = Rows(*map(torch.cat, zip(rows, *more, strict=True)))
        groups = torch.arange(len(rows.y))
    predictor.place(job.hardware.device).calibration["count"] = len(rows.y)
    cross_calibrate(predictor, rows, groups, job.registry, job.trainer_maker(resumable=False))
    return predictor


def _batch_name(job: Job) -> str | None:
    return None if (name := job.settings.get("batch")) is None else str(name)


def _evaluate_calibration(
    job: Job, predictor: Predictor, folder: Path, part: Part, evaluation: Path
) -> None:
    rows, context = job.data.part_rows(part), _test_context(job, predictor)
    _, covered, _ = _test(job, predictor, part, context, evaluating=False)
    metrics = results.calibration_metrics(job, predictor, rows, context, covered)
    metrics["n_calibration"] = files.read_json(folder / "metrics.json")["n_calibration"]
    place = evaluation / "calibration" / folder.name
    job.ranks.first(
        lambda: storage.save_result(place, metrics | sequence_numbers(job.run.path, place), covered)
    )


def _remove_evaluations(job: Job, calibration: Path) -> None:
    """Remove the results on other rows of a calibration that is being replaced."""
    for evaluation in files.folders_in(job.run.path / "evaluation"):
        files.remove_written(evaluation / "calibration" / calibration.name / "rows.safetensors")


def _test_context(job: Job, predictor: Predictor) -> RowContext:
    method = predictor.method
    return job.context(TEST_ROWS, predictor.columns, [*method.segments]) if method else NO_CONTEXT


def _test(
    job: Job, predictor: Predictor, part: Part, context: RowContext, evaluating: bool
) -> tuple[Columns, Columns, Columns]:
    """Predict a part. Return the model's metrics by row, the regions', and data for plots."""
    (x, y), target, significance = job.data.part_rows(part), predictor.target, job.data.significance
    if not len(y):
        return {}, {}, {}
    if isinstance(predictor.method, Online):  # predicting changes its state
        predictor = predictor.replaced(method=deepcopy(predictor.method))
    found, extra = (cache.Columns(), cache.Columns()), dict[str, Tensor]()
    novelty = predictor.novelty if job.settings["input"] is not None else None

    def chunks() -> Iterator[tuple[Columns, Columns]]:
        batches = _batches(job, predictor, part)
        for batch, prediction, region in predictor.regions(batches, context, "Evaluation"):
            own = target.by_row(prediction, batch.y, significance) if evaluating else {}
            if own and job.settings.get("metrics"):
                own["point"] = prediction.mean if target.continuous else prediction.probabilities
            if own and not extra and not job.ranks.rank:
                extra.update(_reverse_process(predictor, batch, own))
                extra.update(target.plotted(prediction, batch.x))
            covered = {} if region is None else target.covered_by_row(prediction, region, batch.y)
            novel = novelty(batch.x, prediction.features)._asdict() if novelty else {}
            yield own, covered | novel

    for parts in job.ranks.gathered(chunks()):
        for whole, columns in zip(found, parts, strict=True):
            whole.append(columns)
    own, covered = (each.whole() for each in found)
    if novelty:
        (watch := Watch(novelty)).add(Novel(*map(covered.pop, Novel._fields)))
        job.ranks.first(watch.finish)
    features = job.data.preprocessing.features if isinstance(x, Tensor) else []
    plotted = {"x": x[:, 0]} if [column.kind for column in features] == ["number"] else {}
    names, time = [column.name for column in features], job.settings["data"].get("time")
    times = {"time": x[:, names.index(time)].clone()} if time in names else {}
    return own | plotted, covered | times, extra


def _reverse_process(predictor: Predictor, batch: Batch, rows: Columns) -> Columns:
    """Return reverse-process paths, (draws, steps), for one of the batch's most uncertain rows."""
    if not isinstance(predictor.model, Card):
        return {}
    spread = -rows["confidence"] if "confidence" in rows else (rows["upper"] - rows["lower"])[:, 0]
    row = spread.argsort(stable=True)[[len(spread) * 19 // 20]]
    sampling = replace(predictor.sampling, n_samples=PATHS)
    paths = predictor.model.trajectory(batch.x, sampling, row)[0]
    steps = torch.linspace(0, paths.shape[1] - 1, STEPS + 1).round().long().unique()
    output = predictor.target.plotted_output(rows, int(row))
    where = {"path_steps": steps, "path_row": row, "path_output": torch.tensor([output])}
    return {"paths": paths[:, steps, output], **where}


def _description(job: Job, predictor: Predictor) -> dict[str, Any]:
    """Return what `calibrator.json` records of a new calibration's settings and rows."""
    description = {key: job.settings[key] for key in (*CALIBRATION, *SAMPLING)}
    description |= results.origin(job) | {
        "rows": job.data.fingerprint,
        "batch": _batch_name(job),
        "count": len(job.data.calibration_rows.y),
        "named": job.settings["name"] is not None,
        "request": digest(calibration_request(job), 16),
        "columns": vars(job.columns),
    }
    if job.settings["model"]["kind"] == "logits":  # `load` needs their layout, and has no model
        description["inputs"] = predictor.model.preprocessing.source
    return description
