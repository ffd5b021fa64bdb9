"""Calibrating a trained model, and judging it and its regions in one pass over the test rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cardcp import files
from cardcp.conformal.regions import Boxes
from cardcp.conformal.threshold import rank
from cardcp.metrics import classification, regression
from cardcp.metrics.coverage import chance_range
from cardcp.models.base import Model
from cardcp.runs import storage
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
            "method": {"kind": method, **job.catalogue("method", method).defaults},
            "score": {"kind": score, **job.catalogue("score", score).defaults},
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
        judges["calibration"] = partial(_judge_regions, calibrator)

    rows = _judge_test_rows(job, model, judges)
    if evaluate:
        figures, x = _model_figures(job, rows["model"]), job.data.test_rows.x
        plotted = {"x": x[:, 0]} if x.shape[1] == 1 else {}
        storage.save_result(evaluation_folder(job), figures, rows["model"] | plotted)
    if calibrate:
        with files.atomic(calibration_folder(job)) as scratch:
            storage.save_calibrator(scratch, calibrator.state, job.settings)
            figures = _calibration_figures(job, rows["calibration"])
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


def _judge_regions(calibrator: Any, prediction: Any, y: Tensor) -> Columns:
    region = calibrator.predict(prediction)
    ends = {"lower": region.lower, "upper": region.upper} if isinstance(region, Boxes) else {}
    return {"y": y, "covered": region.covers(y), "size": region.size, **ends}


def _model_figures(job: Job, rows: Columns) -> dict[str, Any]:
    """Add what the best constant scores, to show whether f_φ learned anything."""
    metrics, seen = METRICS[job.data.task], job.data.train_rows.y
    if not rows:
        return dict.fromkeys(metrics.MAIN_FIGURES) | {"n_test": 0}
    if job.data.task == "classification":
        constant = {"constant_accuracy": (rows["y"] == seen.mode().values).double().mean().item()}
    else:
        constant = {"constant_rmse": (rows["y"] - seen.mean(0)).square().mean().sqrt().item()}
    return dict.fromkeys(metrics.MAIN_FIGURES) | metrics.summary(rows) | constant


def _calibration_figures(job: Job, rows: Columns) -> dict[str, Any]:
    alpha, n = job.settings["alpha"], len(job.data.calibration_rows.y)
    n_test = len(job.data.test_rows.y)
    low, high = chance_range(rank(n, alpha), n, n_test) if rows else (None, None)
    return {
        "method": job.settings["method"]["kind"],
        "score": job.settings["score"]["kind"],
        "alpha": alpha,
        "coverage": rows["covered"].double().mean().item() if rows else None,
        "size": rows["size"].mean().item() if rows else None,
        "n_calibration": n,
        "n_test": n_test,
        "fell_back": False,
        "chance_low": low,
        "chance_high": high,
    }
