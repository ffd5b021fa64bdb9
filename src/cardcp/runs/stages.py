"""What each command does, in order. Work whose files exist is not done again."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cardcp import files
from cardcp.errors import CardcpError, DivergenceError, warn
from cardcp.report.findings import Findings, Result
from cardcp.report.page import render
from cardcp.runs import storage
from cardcp.runs.assessment import assess, calibration_folder, evaluation_folder
from cardcp.runs.folder import RunFolder
from cardcp.runs.job import Job, Request, prepare
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, select
from cardcp.tracking.base import Tracker
from cardcp.training.fitter import Fitter


@dataclass(frozen=True)
class Outcome:
    """What a command has to show, with only the results that it was asked for."""

    findings: Findings
    report: Path
    reused_model: bool = False


def train(request: Request) -> Outcome:
    """Prior, diffusion, calibration, evaluation."""
    overwrite = request.settings["overwrite"]
    job = prepare(request, retraining=overwrite)
    storage.new_model(job.settings, job.data.preprocessing, job.catalogue)  # checks its keys
    job.run.check_usable()
    with job.run.lock(job.progress), _tracker(job, "train") as tracker:
        # The jobs of a sweep overwrite a run once between them, not each other's results.
        if overwrite and job.run.started:
            overwrite = job.run.read_config().get("launch") != job.launch
        reused = job.run.trained and job.data.trains and not overwrite
        if job.run.started and overwrite:
            _retrain(job, tracker)
        else:
            if job.run.started:
                job.check_run_matches()
            if not job.run.trained:
                _train(job, job.run, tracker)
        calibrating = len(job.data.calibration_rows.y) > 0
        findings = _complete(job, calibration_folder(job) if calibrating else None)
        tracker.finish(findings)
    return Outcome(findings, job.run.report, reused)


def calibrate(request: Request) -> Outcome:
    """Add a calibration to a trained run. Where there is nothing to train, make the run too."""
    if request.catalogue.cls("data", request.settings["data"]["kind"]).trains:
        job = _prepare_trained(request)
    else:
        job = prepare(request)
        if not job.run.trained or job.run.mismatches(job.settings, job.data.fingerprint):
            return train(replace(request, in_sweep=True))  # its keys have had their warning
    if not len(job.data.calibration_rows.y):
        raise CardcpError(
            f"{job.run.path} held out no rows for calibration, and rows that a model trained on "
            "give no guarantee. Train a run with data.calibration=0.2."
        )
    with job.run.lock(job.progress), _tracker(job, "calibrate") as tracker:
        job.check_run_matches()
        findings = _complete(job, calibration_folder(job), recalibrate=job.settings["overwrite"])
        tracker.finish(findings)
    return Outcome(findings, job.run.report)


def evaluate(request: Request) -> Outcome:
    """Judge a trained run again, with its own sampler or another."""
    job = _prepare_trained(request)
    if not request.in_sweep and any(key.split(".")[0] in CALIBRATION for key in request.named):
        warn("Evaluating makes no new calibration. Use cardcp-calibrate for that.")
    with job.run.lock(job.progress), _tracker(job, "evaluate") as tracker:
        job.check_run_matches()
        findings = _complete(job, None, reevaluate=True)
        tracker.finish(findings)
    return Outcome(findings, job.run.report)


def _tracker(job: Job, command: str) -> Tracker:
    sampling = digest(select(job.settings, (*SAMPLING, *CALIBRATION)), 6)
    name = "-".join([*(job.settings[group]["kind"] for group in ("method", "score")), sampling])
    return job.build("logger", job.run.path, job.settings, job.launch, command, name)


def _prepare_trained(request: Request) -> Job:
    if request.settings["run"] is not None:
        _check_trained(RunFolder.of(request.settings))  # before any data is loaded
    job = prepare(request)
    _check_trained(job.run)
    job.check_run_matches()
    return job


def _check_trained(run: RunFolder) -> None:
    if not run.started:
        raise CardcpError(
            f"There is no run in {run.path}. Train it first, or set run= to a trained run's folder."
        )
    if not run.trained:
        raise CardcpError(f"{run.path} has not finished training. Train it again to resume.")


def _train(job: Job, run: RunFolder, tracker: Tracker) -> None:
    is_new = not run.started
    if is_new:
        run.write_config(job.settings, job.automatic, job.launch, job.data.fingerprint)
    model = storage.new_model(job.settings, job.data.preprocessing, job.catalogue)
    fitter = Fitter(job.hardware, run.path / "checkpoints", tracker.curves, job.progress)
    try:
        model.fit(job.data, fitter)
    except DivergenceError:
        if is_new:  # it would only diverge again, and its settings would block the corrected ones
            run.clear()
        raise
    storage.save_model(run.model, model, run.read_config())


def _retrain(job: Job, tracker: Tracker) -> None:
    """Train beside the old run, which gives way only to a finished model."""
    new = RunFolder(job.run.path / ".replacement")
    if new.started and new.mismatches(job.settings, job.data.fingerprint):
        new.clear()
    try:
        _train(job, new, tracker)
    except CardcpError:
        files.remove(new.path)
        raise
    job.run.replace_with(new)


def _complete(
    job: Job, calibration: Path | None, *, reevaluate: bool = False, recalibrate: bool = False
) -> Findings:
    """Do what is missing, rebuild the report, and return the results that were asked for."""
    run, evaluation = job.run, evaluation_folder(job)
    evaluate = reevaluate or not (evaluation / "metrics.json").exists()
    calibrate = calibration is not None and (recalibrate or not calibration.exists())
    model = storage.load_model(run.model, job.catalogue)
    if evaluate or calibrate:
        assess(job, model, evaluate=evaluate, calibrate=calibrate)

    def results(*folders: Path) -> list[Result]:
        done = [folder for folder in folders if (folder / "metrics.json").exists()]
        return [storage.load_result(f, "" if f == run.path else f.name) for f in done]

    evaluations, calibrations = (
        sorted((run.path / name).glob("[!.]*")) for name in ("evaluation", "calibration")
    )
    findings = partial(Findings, run.read_config(), model.preprocessing)
    everything = findings(results(run.path, *evaluations), results(*calibrations))
    files.write_text(run.report, render(everything))
    return findings(results(evaluation), results(*([calibration] if calibration else calibrations)))
