"""What train, calibrate and evaluate do, in order. Work whose files exist is not done again.

Every rank runs all of this. Only the first looks at the run's folder to decide, and writes to it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cardcp import files
from cardcp.conformal.chance import too_low
from cardcp.conformal.cv_plus import CVPlus
from cardcp.conformal.online import Online
from cardcp.errors import CardcpError, DivergenceError, suggestion, warn
from cardcp.report.page import render
from cardcp.report.run_results import Result, RunResults
from cardcp.runs import calibrators, migration, naming, sharing, storage
from cardcp.runs.assessment import (
    assess,
    check_calibrations,
    check_can_calibrate,
    stored_predictor,
    update,
)
from cardcp.runs.fitting import fit, untrained
from cardcp.runs.folder import RunFolder
from cardcp.runs.job import Job, Request
from cardcp.runs.predictor import Predictor
from cardcp.runs.preparation import prepare, prepare_training, prepare_with_input
from cardcp.runs.results import own_metrics
from cardcp.runs.settings import CALIBRATION, SAMPLING, digest, select
from cardcp.tracking.loggers import JobInfo, Loggers
from cardcp.training.hardware import Hardware


@dataclass(frozen=True)
class Outcome:
    """What a command prints. `run_results` has only the results that it was asked for."""

    run_results: RunResults
    report: Path
    reused_model: bool = False
    calibration: str | None = None  # the one that `calibrate` made
    objective: float | None = None  # for a tuner
    check_failed: bool = False
    updated: bool = False  # whether an online calibration learned from new rows


def train(request: Request, hardware: Hardware) -> Outcome | None:
    """Train the prior and the diffusion, then calibrate and evaluate."""
    if request.settings["input"] is not None:
        raise CardcpError("input= is for a trained run. To train on a file, use data.path=.")
    job = prepare_training(request, hardware)
    predictor = untrained(job.settings, job.data, job.registry)
    if _has_calibration_rows(job):
        check_can_calibrate(job)
    with _locked(job, "train") as loggers:
        replaces = job.ranks.first(partial(_must_replace, job))
        reuses = not replaces and job.ranks.first(lambda: job.run.trained)
        with _replacing(job) if replaces else nullcontext(job) as working:
            if not reuses:
                request.explain(job.data.understood)
                _train(working, predictor, loggers)
            del predictor  # the saved model is what gets evaluated
            calibration = naming.calibration_folder(working) if _has_calibration_rows(job) else None
            outcome = _on_own_rows(working, loggers, calibration, again=False)
    reused = reuses and job.data.learns
    return outcome and replace(outcome, report=job.run.report, reused_model=reused)


def calibrate(request: Request, hardware: Hardware) -> Outcome | None:
    """Add a calibration to a trained run. Where there is nothing to train, make the run too."""
    job = _prepare_trained(request, hardware, calibrating=True)
    comes_trained = job.settings["input"] is None and not job.data.learns
    if comes_trained and job.ranks.first(lambda: not job.run.trained or job.mismatches(job.run)):
        return train(replace(request, in_sweep=True), hardware)  # warn only once
    job.run.check_trained()
    if not _has_calibration_rows(job):
        raise CardcpError(
            f"{job.run.path} held out no rows for calibration, and rows that a model trained on "
            "give no guarantee. Give new rows with input=, or train with data.calibration=0.2."
        )
    check_can_calibrate(job)
    with _locked(job, "calibrate") as loggers:
        job.check_run_matches()
        folder = naming.calibration_folder(job)
        work = _on_own_rows if job.settings["input"] is None else _on_new_rows
        outcome = work(job, loggers, folder, again=job.settings["overwrite"])
    return outcome and replace(outcome, calibration=folder.name)


def evaluate(request: Request, hardware: Hardware) -> Outcome | None:
    """Evaluate a trained run again: with another sampler, or with its calibrations on new rows."""
    job = _prepare_trained(request, hardware, calibrating=False)
    job.run.check_trained()
    if not request.in_sweep and any(key.split(".")[0] in CALIBRATION for key in request.named):
        warn("Evaluating makes no new calibration. Use cardcp-calibrate for that.")
    with _locked(job, "evaluate") as loggers:
        job.check_run_matches()
        run, name, folder = job.run.path, job.settings["calibration"], naming.evaluation_folder(job)
        checked = calibrators.chosen_calibration(run, name) if job.settings["check"] else None
        if job.settings["check"] and checked is None:
            raise CardcpError(f"{run} has no calibration to check. Use cardcp-calibrate.")
        retested = [] if job.settings["input"] is None else calibrators.calibrations_of(run, name)
        assess(job, predictor := stored_predictor(job), folder, None)
        check_calibrations(job, predictor, retested, folder)
        outcome = _outcome(job, loggers, folder, None)
        if checked is None:
            return outcome
        if retested:
            checked = folder / "calibration" / checked.name
        if not (metrics := files.read_json(checked / "metrics.json"))["n_test"]:
            raise CardcpError(f"{checked.name} has no test rows to check. Give some with input=.")
        return outcome and replace(outcome, check_failed=too_low(metrics))


def _has_calibration_rows(job: Job) -> bool:
    """Whether there are rows to calibrate on. CV+ uses the training rows too."""
    return len(job.data.calibration_rows.y) > 0 or isinstance(job.calibrator(), CVPlus)


def _prepare_trained(request: Request, hardware: Hardware, calibrating: bool) -> Job:
    if request.settings["input"] is not None:
        return prepare_with_input(request, hardware, calibrating=calibrating)
    return prepare(request, hardware)


@contextmanager
def _locked(job: Job, command: str) -> Iterator[Loggers | None]:
    """Hold the run's lock, and on the first rank yield the job's loggers."""
    asked = select(job.settings, (*SAMPLING, *CALIBRATION)) | {"input": naming.input_name(job)}
    method, score = job.settings["method"]["kind"], job.settings["score"]["kind"]
    name = f"{method}-{score}-{digest(asked, 6)}"

    def enter() -> Loggers:
        job.run.check_usable()
        if job.source and command == "train" and (job.settings["overwrite"] or not job.run.trained):
            sharing.check_source(job.source, job.data)
        stack.enter_context(job.run.lock(job.request.progress))
        info = JobInfo(job.run.path, job.settings, job.request.launch, command, name)
        return stack.enter_context(Loggers(info, job.loggers()).running())

    own_metrics(job)
    with ExitStack() as stack:
        stack.callback(job.data.teardown, "fit")
        yield job.ranks.only_first(enter)


def _must_replace(job: Job) -> bool:
    """Whether the folder holds a run that must be trained again. Refuse one of other settings."""
    run = job.run
    if not run.started:
        if job.settings["run"] is None:
            migration.warn_of_namesakes(run.namesakes())
        return False
    # Only the first job of a sweep overwrites the run. The others keep its results.
    if job.settings["overwrite"] and run.read_config()["launch"] != job.request.launch:
        return True
    if reason := job.outdated(run):
        warn(f"{run.path} is trained again, since {reason}.")
        return True
    job.check_run_matches()
    return False


def _train(job: Job, predictor: Predictor, loggers: Loggers | None) -> None:
    """Fit the model, from its last checkpoints if it has any, and save it."""
    run, first = job.run, job.ranks.first
    if job.source:
        sharing.take_prior(job.source, predictor.model, job.settings["model"]["prior"]["sha256"])
    if is_new := first(lambda: not run.started):
        first(job.write_config)
    training_loggers = loggers.for_training(run.path / "logs") if loggers else ()
    if first(lambda: run.trained):  # a replacement that was stopped during its evaluation
        return
    try:
        fit(predictor, job.data, job.trainer_maker(training_loggers))
    except CardcpError as error:
        # Remove a new run that cannot be resumed: its config would refuse corrected settings.
        hopeless = isinstance(error, DivergenceError) or not (run.path / "checkpoints").exists()
        if is_new and hopeless and not job.ranks.rank:
            run.clear()
        raise
    first(partial(sharing.record_rows, job))
    first(lambda: storage.save_model(run.model, predictor.model, run.read_config()))


@contextmanager
def _replacing(job: Job) -> Iterator[Job]:
    """Yield the job in a hidden subfolder, which replaces the run only once it is complete."""
    new = replace(job, run=RunFolder(job.run.path / ".replacement"))

    def begin() -> None:
        if not new.run.started or job.mismatches(new.run) or job.outdated(new.run):
            files.remove(new.run.path)
        new.write_config()  # record this launch, so that its other jobs do not overwrite again

    def end() -> None:
        if not job.settings["overwrite"]:
            warn(f"The earlier run is kept in {job.run.keep_copy()}.")
        files.switch(job.run.path, new.run.path)

    job.ranks.first(begin)
    try:
        yield new
    except CardcpError:
        if not job.ranks.rank and not new.run.trained:
            files.remove(new.run.path)
        raise
    job.ranks.first(end)


def _on_own_rows(
    job: Job, loggers: Loggers | None, calibration: Path | None, *, again: bool
) -> Outcome | None:
    """Evaluate and calibrate on the run's held-out rows, unless that is done already."""
    evaluation, first = naming.evaluation_folder(job), job.ranks.first
    evaluates = bool(job.settings["metrics"]) or not first((evaluation / "metrics.json").exists)
    calibrates = calibration and (again or first(partial(_must_calibrate, job, calibration)))
    if evaluates or calibrates:
        due = evaluation if evaluates else None, calibration if calibrates else None
        assess(job, stored_predictor(job), *due)
    return _outcome(job, loggers, evaluation, calibration)


def _on_new_rows(
    job: Job, loggers: Loggers | None, calibration: Path, *, again: bool
) -> Outcome | None:
    """Calibrate on the rows of `input=`, or update an existing online calibration with them."""
    updated = False
    if again or job.ranks.first(partial(_must_calibrate, job, calibration)):
        assess(job, stored_predictor(job), None, calibration)
    elif isinstance(job.calibrator(), Online):
        updated = update(job, calibration)
        tested = naming.evaluation_folder(job) / "calibration" / calibration.name
        calibration = tested if job.ranks.first((tested / "metrics.json").exists) else calibration
    outcome = _outcome(job, loggers, job.run.path, calibration)
    return outcome and replace(outcome, updated=updated)


def _outcome(
    job: Job, loggers: Loggers | None, evaluation: Path, calibration: Path | None
) -> Outcome | None:
    """On the first rank, rebuild the report and return the results in these folders."""
    outcome = job.ranks.only_first(lambda: _report(job.run, evaluation, calibration, loggers))
    return outcome and replace(outcome, objective=_objective(job, outcome.run_results))


def _must_calibrate(job: Job, folder: Path) -> bool:
    """Whether to calibrate: the folder has no calibration, or its score or method was edited."""
    if not calibrators.is_calibration(folder):
        return True
    stored, request = calibrators.read_calibration(folder), naming.calibration_request(job)
    if stored.get("request") == digest(request, 16):
        return False
    if stored.get("named") or job.settings["name"] is not None:
        raise CardcpError(
            f"{job.run.path} has a calibration named {folder.name}, from other rows, settings or "
            "code. Choose another name with name=, or replace it with overwrite=true."
        )
    return "sources" in request


def _objective(job: Job, run_results: RunResults) -> float | None:
    """Return the metric that `objective` names, or else the first validation metric there is."""
    results = [*run_results.calibrations[:1], run_results.evaluations[0]]
    metrics = {k: v for each in results for k, v in each.metrics.items() if type(v) in (int, float)}
    if (name := job.settings["objective"]) is None:
        names = [f"validation_{n}" for n in run_results.preprocessing.target.validation_metrics]
        return next((metrics[name] for name in names if name in metrics), None)
    if name not in metrics:
        choices = suggestion(str(name), [key for key in metrics if key.startswith("validation_")])
        raise CardcpError(
            f"objective is {name}, which this run lacks. {choices} A model that holds out no rows "
            "has validation metrics only with data.validation=0.1."
        )
    if not name.startswith(("validation_", "denoiser_")):
        warn(f"objective={name} is measured on the test rows. Once tuned on, they are no test.")
    return float(metrics[name])


def _report(
    run: RunFolder, evaluation: Path, calibration: Path | None, loggers: Loggers | None
) -> Outcome:
    def results(*folders: Path) -> list[Result]:
        done = [folder for folder in folders if (folder / "metrics.json").exists()]
        return [storage.load_result(f, "" if f == run.path else f.name) for f in done]

    def evaluations(*folders: Path) -> list[Result]:
        found = results(*folders)
        return [replace(r, name=naming.without_hash(r.name, r.metrics.get("input"))) for r in found]

    def under(folder: Path, pattern: str) -> list[Path]:
        return sorted(path.parent for path in folder.glob(f"{pattern}/[!.]*/rows.safetensors"))

    if not (run.path / "metrics.json").exists():
        raise CardcpError(f"{run.path} has not been evaluated. Run its train command again first.")
    calibrations = calibrators.calibrations_of(run.path, None)
    run_results = partial(RunResults, run.read_config(), storage.read_preprocessing(run.model))
    everything = run_results(
        evaluations(run.path, *under(run.path, "evaluation")),
        results(*calibrations, *under(run.path, "evaluation/*/calibration")),
    )
    default = calibrators.default_calibration(run.path)
    files.write_text(run.report, render(everything, default.name if default else None))
    shown = [calibration] if calibration else under(evaluation, "calibration") or calibrations
    asked = run_results(evaluations(evaluation), results(*shown))
    if loggers:
        loggers.log_results(asked)
    return Outcome(asked, run.report)
