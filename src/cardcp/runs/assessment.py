"""Calibrating a trained model, and judging it and its regions in one pass over the test rows."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cardcp import files
from cardcp.conformal.methods import Method
from cardcp.conformal.threshold import rank
from cardcp.data.logits import Logits
from cardcp.metrics import classification, coverage, regression
from cardcp.models.base import Model
from cardcp.runs import storage
from cardcp.runs.calibrators import save_calibrator
from cardcp.runs.job import Job
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, flatten, select

CHUNK = 1024  # test rows whose draws are in memory at once
METRICS = {"regression": regression, "classification": classification}

Columns = dict[str, Tensor]
Judge = Callable[[Any, Tensor], Columns]


def evaluation_folder(job: Job) -> Path:
    """Return where the model's figures go: the run itself, if the sampler is the run's own."""
    if select(job.settings, SAMPLING) == select(job.run.read_config(), SAMPLING):
        return job.run.path
    sampler = job.settings["sampler"]
    options = [f"{key}{value}" for key, value in sampler.items() if key != "kind" and value]
    name = "-".join([sampler["kind"], *options, f"n{job.settings['n_samples']}"])
    return job.run.path / "evaluation" / name


def calibration_folder(job: Job) -> Path:
    """Return `calibration/<method>-<score>-<alpha>`, with a hash if other settings are unusual."""
    settings = job.settings
    method, score = settings["method"]["kind"], settings["score"]["kind"]
    usual = select(job.run.read_config(), SAMPLING) | flatten(
        {
            "method": {"kind": method, **job.catalogue.defaults("method", method)},
            "score": {"kind": score, **job.catalogue.defaults("score", score)},
            "alpha": settings["alpha"],
            "empty": "never",
        }
    )
    actual = select(settings, (*SAMPLING, *CALIBRATION))
    suffix = "" if actual == usual else f"-{digest(actual, 6)}"
    return job.run.path / "calibration" / f"{method}-{score}-{settings['alpha']}{suffix}"


def assess(job: Job, model: Model, *, evaluate: bool, calibrate: bool) -> None:
    """Write the model's figures, or a calibration with its own, or both."""
    model.to(job.hardware.device)
    judges: dict[str, Judge] = {"model": METRICS[job.data.task].by_row} if evaluate else {}
    if calibrate:
        calibrator, (x, y) = job.calibrator(), job.data.calibration_rows
        with job.progress("Calibration", len(x)) as advance:
            calibrator.calibrate(model.predict(x, replace(job.sampling(), advance=advance)), y)
        judges["calibration"] = lambda some, y: coverage.by_row(some, calibrator.predict(some), y)

    rows = _judge_test_rows(job, model, judges)
    if evaluate:
        figures, x = _model_figures(job, rows["model"]), job.data.test_rows.x
        plotted = {"x": x[:, 0]} if x.shape[1] == 1 else {}
        storage.save_result(evaluation_folder(job), figures, rows["model"] | plotted)
    if calibrate:
        with files.atomic(calibration_folder(job)) as scratch:
            save_calibrator(scratch, calibrator, _calibrator_description(job))
            figures = _calibration_figures(job, calibrator, rows["calibration"])
            rows["calibration"].pop("projections", None)  # large, and of no more use
            storage.save_result(scratch, figures, rows["calibration"])


def _judge_test_rows(job: Job, model: Model, judges: Mapping[str, Judge]) -> dict[str, Columns]:
    x, y = job.data.test_rows
    if not len(x):
        return {name: {} for name in judges}
    parts: dict[str, list[Columns]] = {name: [] for name in judges}
    with job.progress("Evaluation", len(x)) as advance:
        sampling = replace(job.sampling(), advance=advance)
        for some_x, some_y in zip(x.split(CHUNK), y.split(CHUNK), strict=True):
            prediction = model.predict(some_x, sampling)
            for name, judge in judges.items():
                parts[name].append(judge(prediction, some_y))
    return {
        name: {column: torch.cat([part[column] for part in pieces]) for column in pieces[0]}
        for name, pieces in parts.items()
    }


def _model_figures(job: Job, rows: Columns) -> dict[str, Any]:
    """Add what the best constant scores, to show whether f_φ learned anything."""
    metrics = METRICS[job.data.task]
    seen = (job.data.train_rows if job.data.trains else job.data.test_rows).y
    if not rows:
        return dict.fromkeys(metrics.MAIN_FIGURES) | {"n_test": 0}
    if job.data.task == "classification":
        constant = {"constant_accuracy": (rows["y"] == seen.mode().values).double().mean().item()}
    else:
        constant = {"constant_rmse": (rows["y"] - seen.mean(0)).square().mean().sqrt().item()}
    return dict.fromkeys(metrics.MAIN_FIGURES) | metrics.summary(rows) | constant


def _calibration_figures(job: Job, method: Method, rows: Columns) -> dict[str, Any]:
    alpha, n, n_test = job.settings["alpha"], method.n_level, len(job.data.test_rows.y)
    tested = rows and method.guaranteed
    low, high = coverage.chance_range(rank(n, alpha), n, n_test) if tested else (None, None)
    figures = {
        "method": job.settings["method"]["kind"],
        "score": job.settings["score"]["kind"],
        "alpha": alpha,
        "coverage": None,
        "size": None,
        "n_calibration": len(job.data.calibration_rows.y),
        "n_level": n,
        "n_test": n_test,
        "fell_back": method.fell_back is not None,
        "chance_low": low,
        "chance_high": high,
    }
    columns = {name: column.numpy() for name, column in rows.items()}
    classes = job.data.preprocessing.classes
    return figures | (coverage.summary(columns, alpha, classes) if rows else {})


def _calibrator_description(job: Job) -> dict[str, Any]:
    """Record the sampler too, and for someone else's logits, what `load` needs to read them."""
    description, data = {key: job.settings[key] for key in (*CALIBRATION, *SAMPLING)}, job.data
    if isinstance(data, Logits):
        features = data.test_rows.x.shape[1] - data.preprocessing.outputs
        description["inputs"] = asdict(data.outputs) | {"task": data.task, "features": features}
    return description
