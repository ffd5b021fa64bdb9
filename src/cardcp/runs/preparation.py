"""From a request to a job. Everything that can be checked is, and nothing is written to a run."""

from dataclasses import replace
from pathlib import Path

import torch

from cardcp import files
from cardcp.conformal.online import Online
from cardcp.data.logits import Logits
from cardcp.data.new_rows import NewRows
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError, UnsuitableError, check_count, warn
from cardcp.runs import resolution, sharing, storage
from cardcp.runs import settings as keys
from cardcp.runs.calibrators import DESCRIPTION, LATEST, calibrations_of
from cardcp.runs.folder import RunFolder
from cardcp.runs.job import CHANGED_ROWS, Job, Request
from cardcp.runs.pipeline import sampling_of
from cardcp.runs.settings import (
    CALIBRATION,
    DIALECT,
    SAMPLING,
    Settings,
    differences,
)
from cardcp.runs.tensors import read_tensors
from cardcp.training.hardware import Hardware


def prepare(request: Request, hardware: Hardware) -> Job:
    """Return a job on the run's own data, which is read as it was for the run's model."""
    job = _prepared(request, hardware, training=False, retraining=False)
    if job.run.trained and job.run.started and _has_trained_rows(job):
        job.data.fingerprint = job.run.read_config()["fingerprint"]
    if job.run.started and not request.settings["overwrite"]:  # which explains any later fault
        job.check_run_matches()
    return _checked(_as_trained(job))


def prepare_training(request: Request, hardware: Hardware) -> Job:
    """Like `prepare`, but the data is read afresh, so that any change in it shows."""
    overwrite = request.settings["overwrite"]
    job = _prepared(request, hardware, training=True, retraining=overwrite)
    if job.run.started and not overwrite:
        if not job.outdated(job.run) or job.mismatches(job.run) not in ([], [CHANGED_ROWS]):
            job.check_run_matches()
            job = _as_trained(job)
        elif request.settings["run"] is not None:
            job = _prepared(request, hardware, training=True, retraining=True)
    return _checked(job)


def _prepared(request: Request, hardware: Hardware, *, training: bool, retraining: bool) -> Job:
    registry, named = request.registry, request.named
    asked: Settings = _with_inherited(request, retraining) | {"input": None}
    if registry.cls("data", asked["data"]["kind"]) is Logits:
        if "model" in named and asked["model"]["kind"] not in ("logits", "prior"):
            raise UnsuitableError("data=logits holds a model's outputs already. Leave out model=.")
        asked = asked | {"model": {"kind": "logits"}, "backbone": {"kind": "auto"}}
    elif asked["model"]["kind"] == "logits" and "model" not in named:
        asked = asked | {key: request.settings[key] for key in ("model", "backbone")}

    job = _resolved(request, hardware, asked, training)
    data = job.data
    if job.source and job.source.trained and data.preprocessing.image:  # f_φ reads them as it did
        source = storage.read_preprocessing(job.source.model).source
        data.preprocessing = replace(data.preprocessing, source=source)
    return job


def prepare_with_input(request: Request, hardware: Hardware, *, calibrating: bool) -> Job:
    """Return a job on new labelled rows. The keys on how to read and split data are about them."""
    own = [f"data.{key}" for key in (*DIALECT, "test")]
    run, given = locate(request, hardware), request.settings["data"]
    run.check_trained()
    stored = run.read_config()
    if calibrating and (earlier := _continued(request, run)):
        request = replace(request, settings=request.settings | {"name": earlier.name})
        described = files.read_json(files.standing(earlier) / DESCRIPTION)
        stored |= {key: described[key] for key in (*CALIBRATION, *SAMPLING)}
    asked = keys.inherit(stored, request.settings, set(request.named) - set(own))
    preprocessing = storage.read_preprocessing(run.model)
    data = NewRows(
        path=request.settings["input"],
        test=(given["test"] if "data.test" in request.named else 0) if calibrating else None,
        dialect={key: given[key] for key in DIALECT},
        ordered=issubclass(request.registry.cls("method", asked["method"]["kind"]), Online),
    )
    data.preprocessing, data.progress = preprocessing, request.progress
    data.setup()
    sharing.mind_known_rows(data, run.whole)
    settings = resolution.for_use(asked, preprocessing.target, request.registry)
    return _checked(Job(request, settings, [], data, run, hardware))


def locate(request: Request, hardware: Hardware) -> RunFolder:
    """Return the run that `run=` names, or else the one that the other keys lead to."""
    if request.settings["run"] is not None:
        return RunFolder.of(request.settings)
    if "data" not in request.named:
        raise CardcpError("Name the trained run's folder with run=.")
    return prepare(replace(request, in_sweep=True), hardware).run


def _continued(request: Request, run: RunFolder) -> Path | None:
    """Return the calibration whose settings new rows take: by `name=`, or an online one's."""
    name, chosen = request.settings["name"], request.settings["calibration"]
    asks_anew = any(key.partition(".")[0] in CALIBRATION for key in request.named)
    if chosen is None and not asks_anew and calibrations_of(run.path, None):
        chosen = LATEST
    if name is not None or chosen is None:
        return next((each for each in calibrations_of(run.path, None) if each.name == name), None)
    (folder,) = calibrations_of(run.path, chosen)
    fitted = files.read_json(files.standing(folder) / DESCRIPTION)["fitted"]
    return folder if "n_updated" in fitted else None


def _resolved(request: Request, hardware: Hardware, asked: Settings, training: bool) -> Job:
    shared = sharing.with_source_settings(asked, request.named)
    own = request.named if shared is asked else []  # a backbone that is taken over is resolved
    trained, registry = _stored_preprocessing(shared, training), request.registry
    loaded, data = resolution.load_data(shared, own, registry, request.progress, trained)
    settings = resolution.for_training(loaded, data, registry)
    automatic = keys.filled_in(asked, settings)
    return Job(request, settings, automatic, data, RunFolder.of(settings), hardware)


def _stored_preprocessing(asked: Settings, training: bool) -> Preprocessing | None:
    """Return that of the table's trained run, or of its f_φ's. Today's might differ from it."""
    source = asked["model"].get("prior", {}).get("from")
    for path in (None if training else asked["run"], source):
        if path is not None and (run := RunFolder.at(path)).trained and run.started:
            config, stored = run.read_config(), storage.read_preprocessing(run.model)
            other_data = differences(config, config | {"data": asked["data"]})
            is_older = config["format_version"] < files.FORMAT_VERSION
            if stored.features and (is_older if path == source else not other_data):
                return stored
    return None


def _has_trained_rows(job: Job) -> bool:
    """Whether an earlier release's run, whose fingerprint may read cells otherwise, is of the data.

    It is if all that the model trained on are still training rows.
    """
    if job.run.read_config()["format_version"] == files.FORMAT_VERSION:
        return False
    trained = read_tensors(job.run.whole.path / sharing.TRAINED_ON)["keys"]
    return len(trained) > 0 and bool(torch.isin(trained, job.data.train_rows.keys()).all())


def _as_trained(job: Job) -> Job:
    """Read a table again if it was not read as for the run's model, which may be much older."""
    settings = job.settings | {"run": str(job.run.path)}
    stored = _stored_preprocessing(settings, training=False)
    if stored is None or stored == job.data.preprocessing or job.mismatches(job.run):
        return job
    _, data = resolution.load_data(settings, [], job.registry, job.request.progress, stored)
    return replace(job, data=data)


def _checked(job: Job) -> Job:
    request, data = job.request, job.data
    sampling_of(job.settings, job.registry)
    given, kept = keys.flatten(request.settings), keys.flatten(job.settings)
    idle = [key for key in request.named if given.get(key) is not None and key not in kept]
    idle += [
        key
        for key in ("prior", "denoiser", "schedule")
        if key in request.named and request.settings[key]["kind"] != job.settings[key]["kind"]
    ]
    if idle and not request.in_sweep and job.settings["input"] is None:
        warn(f"This data, model, sampler, method and score do not use {', '.join(idle)}.")
    model = job.registry.cls("model", job.settings["model"]["kind"])
    job.calibrator().check_fits(data.preprocessing.task, model.gives_distribution)
    if isinstance(x := data.train_rows.x, torch.Tensor):
        torch.set_num_threads(job.hardware.threads_for(x.numel()))
    return job


def _with_inherited(request: Request, retraining: bool) -> Settings:
    asked = request.settings
    check_count("seed", asked["seed"], least=0)
    if asked["run"] is None or not RunFolder.of(asked).started:
        return asked
    stored = RunFolder.of(asked).read_config()
    if retraining:  # what suited the old data or model is chosen afresh
        stored = keys.left_open(stored, stored["automatic"])
        usual = request.registry.defaults("model", stored["model"]["kind"])  # with any newer keys
        stored["model"] = keys.updated(usual, keys.flatten(stored["model"]))
    elif "cv_plus" in (stored["method"]["kind"], asked["method"]["kind"]):  # it has its own default
        stored = keys.left_open(stored, {"score.kind"} & {*stored["automatic"]})
    return keys.inherit(stored, asked, request.named)
