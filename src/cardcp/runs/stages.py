"""What train, calibrate and evaluate do, in order. Work whose files exist is not done again.

Every rank runs all of this. Only the first looks at the run's folder to decide, and writes to it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cardcp import files
from cardcp.errors import CardcpError, DivergenceError, warn
from cardcp.models.base import Model
from cardcp.report.findings import Findings, Result
from cardcp.report.page import render
from cardcp.runs import sharing, storage
from cardcp.runs.assessment import assess, check_calibrations
from cardcp.runs.calibrators import calibrations_of
from cardcp.runs.folder import RunFolder
from cardcp.runs.job import Job, Request
from cardcp.runs.naming import calibration_folder, evaluation_folder, input_name
from cardcp.runs.preparation import prepare, prepare_with_input
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, select
from cardcp.tracking.base import Tracker
from cardcp.training.hardware import Hardware


@dataclass(frozen=True)
class Outcome:
    """What a command has to show, with only the results that it was asked for."""

    findings: Findings
    report: Path
    reused_model: bool = False
    calibration: str | None = None  # the one that `calibrate` made
    objective: float | None = None  # for a tuner


def train(request: Request, hardware: Hardware) -> Outcome | None:
    """Prior, diffusion, calibration, evaluation."""
    if request.settings["input"] is not None:
        raise CardcpError("input= is for a trained run. To train on a file, use data.path=.")
    overwrite, first = request.settings["overwrite"], hardware.ranks.first
    job = hardware.ranks.first_then_rest(partial(prepare, request, hardware, retraining=overwrite))
    model = storage.new_model(job.settings, job.data.preprocessing, job.catalogue)  # checks keys
    with _at_work(job, "train") as tracker:
        step = first(lambda: _next_step(job, overwrite))
        if step != "reuse":
            request.explain(job.data.understood)
            if step == "retrain":
                _retrain(job, model, tracker)
            else:
                _train(job, model, job.run, tracker)
        del model  # what is judged is the saved one
        calibrating = len(job.data.calibration_rows.y) > 0
        outcome = _complete(job, tracker, calibration_folder(job) if calibrating else None)
    return outcome and replace(outcome, reused_model=step == "reuse" and job.data.learns)


def calibrate(request: Request, hardware: Hardware) -> Outcome | None:
    """Add a calibration to a trained run. Where there is nothing to train, make the run too."""
    job = _prepare_trained(request, hardware, calibrating=True)
    comes_trained = job.settings["input"] is None and not job.data.learns
    if comes_trained and job.ranks.first(lambda: not job.run.trained or job.mismatches(job.run)):
        return train(replace(request, in_sweep=True), hardware)  # it has had its warnings
    job.run.check_trained()
    if not len(job.data.calibration_rows.y):
        raise CardcpError(
            f"{job.run.path} held out no rows for calibration, and rows that a model trained on "
            "give no guarantee. Give new rows with input=, or train with data.calibration=0.2."
        )
    with _at_work(job, "calibrate") as tracker:
        job.check_run_matches()
        folder = calibration_folder(job)
        outcome = _complete(job, tracker, folder, recalibrate=job.settings["overwrite"])
    return outcome and replace(outcome, calibration=folder.name)


def evaluate(request: Request, hardware: Hardware) -> Outcome | None:
    """Judge a trained run again: with another sampler, or with its calibrations on new rows."""
    job = _prepare_trained(request, hardware, calibrating=False)
    job.run.check_trained()
    if not request.in_sweep and any(key.split(".")[0] in CALIBRATION for key in request.named):
        warn("Evaluating makes no new calibration. Use cardcp-calibrate for that.")
    with _at_work(job, "evaluate") as tracker:
        job.check_run_matches()
        return _complete(job, tracker, None, reevaluate=True)


def _prepare_trained(request: Request, hardware: Hardware, calibrating: bool) -> Job:
    if request.settings["input"] is not None:
        work = partial(prepare_with_input, request, hardware, calibrating=calibrating)
        return hardware.ranks.first_then_rest(work)
    return hardware.ranks.first_then_rest(partial(prepare, request, hardware))


@contextmanager
def _at_work(job: Job, command: str) -> Iterator[Tracker | None]:
    """Hold the run's lock, and on the first rank yield the job's tracker."""
    asked = select(job.settings, (*SAMPLING, *CALIBRATION)) | {"input": input_name(job)}
    name = "-".join(
        [job.settings["method"]["kind"], job.settings["score"]["kind"], digest(asked, 6)]
    )

    def enter() -> Tracker:
        job.run.check_usable()
        if job.source and command == "train" and (job.settings["overwrite"] or not job.run.trained):
            sharing.check_source(job.source, job.data)
        stack.enter_context(job.run.lock(job.request.progress))
        tracker = job.build("logger", job.run.path, job.settings, job.request.launch, command, name)
        return stack.enter_context(tracker)

    with ExitStack() as stack:
        yield job.ranks.only_first(enter)


def _next_step(job: Job, overwrite: bool) -> str:
    """Return `train`, `retrain` or `reuse`."""
    if not job.run.started:
        return "train"
    # The jobs of a sweep overwrite a run once between them, not each other's results.
    if overwrite and job.run.read_config().get("launch") != job.request.launch:
        return "retrain"
    job.check_run_matches()
    return "reuse" if job.run.trained else "train"


def _train(job: Job, model: Model, run: RunFolder, tracker: Tracker | None) -> None:
    first, is_new = job.ranks.first, job.ranks.first(lambda: not run.started)
    if job.source:
        sharing.take_prior(job.source, model, job.settings["model"]["prior"]["sha256"])
    if is_new or run != job.run:  # a replacement belongs to the launch that finishes it
        config = job.settings, job.automatic, job.request.launch, job.data.fingerprint
        first(partial(run.write_config, *config))
    try:
        model.fit(
            job.data,
            job.fitter(run, partial(tracker.curves, run.path / "logs") if tracker else None),
        )
    except CardcpError as error:
        # It would only fail again, and its settings would block the corrected ones.
        hopeless = isinstance(error, DivergenceError) or not (run.path / "checkpoints").exists()
        if is_new and hopeless and not job.ranks.rank:
            run.clear()
        raise
    first(partial(sharing.record_rows, run, job.data))
    first(lambda: storage.save_model(run.model, model, run.read_config()))


def _retrain(job: Job, model: Model, tracker: Tracker | None) -> None:
    """Train beside the old run, which gives way only to a finished model."""
    new = RunFolder(job.run.path / ".replacement")
    job.ranks.first(lambda: new.clear() if new.started and job.mismatches(new) else None)
    try:
        _train(job, model, new, tracker)
    except CardcpError:
        if not job.ranks.rank:
            files.remove(new.path)
        raise
    job.ranks.first(partial(job.run.replace_with, new))


def _complete(
    job: Job,
    tracker: Tracker | None,
    calibration: Path | None,
    *,
    reevaluate: bool = False,
    recalibrate: bool = False,
) -> Outcome | None:
    """Do what is missing, rebuild the report, and return the results that were asked for."""
    run, evaluation, first = job.run, evaluation_folder(job), job.ranks.first
    new_rows = job.settings["input"] is not None
    if new_rows and not reevaluate:
        evaluation = run.path
    evaluate = reevaluate or not (new_rows or first((evaluation / "metrics.json").exists))
    calibrate = calibration is not None and (recalibrate or not first(calibration.exists))
    checked = (
        calibrations_of(run.path, job.settings["calibration"]) if new_rows and evaluate else []
    )
    if evaluate or calibrate:
        model = storage.load_model(run.model, job.catalogue).to(job.hardware.device)
        assess(job, model, evaluation if evaluate else None, calibration if calibrate else None)
        check_calibrations(job, model, checked, evaluation)

    return job.ranks.only_first(lambda: _report(run, evaluation, calibration, tracker))


def _report(
    run: RunFolder, evaluation: Path, calibration: Path | None, tracker: Tracker | None
) -> Outcome:
    def results(*folders: Path) -> list[Result]:
        done = [folder for folder in folders if (folder / "metrics.json").exists()]
        return [storage.load_result(f, "" if f == run.path else f.name) for f in done]

    def under(folder: Path, pattern: str) -> list[Path]:
        return sorted(folder.glob(f"{pattern}/[!.]*"))

    if not (run.path / "metrics.json").exists():
        raise CardcpError(f"{run.path} has not been evaluated. Run its train command again first.")
    calibrations = under(run.path, "calibration")
    findings = partial(Findings, run.read_config(), storage.read_preprocessing(run.model))
    everything = findings(
        results(run.path, *under(run.path, "evaluation")),
        results(*calibrations, *under(run.path, "evaluation/*/calibration")),
    )
    files.write_text(run.report, render(everything))
    shown = [calibration] if calibration else under(evaluation, "calibration") or calibrations
    asked = findings(results(evaluation), results(*shown))
    if tracker:
        tracker.finish(asked)
    return Outcome(asked, run.report)
