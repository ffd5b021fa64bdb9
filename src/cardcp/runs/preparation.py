"""Turning a request into a job: resolve its settings, read its data and check both.

Nothing here writes to a run.
"""

from dataclasses import replace
from pathlib import Path

import torch

from cardcp.conformal.online import Online
from cardcp.data.logits import Logits
from cardcp.data.new_rows import NewRows
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.series.new import NewSeries
from cardcp.errors import CardcpError, UnsuitableError, check_count, warn
from cardcp.runs import migration, resolution, sharing, storage
from cardcp.runs import settings as keys
from cardcp.runs.calibrators import LATEST, calibrations_of, read_calibration
from cardcp.runs.folder import RunFolder
from cardcp.runs.job import Job, Request
from cardcp.runs.opening import sampling_of
from cardcp.runs.settings import CALIBRATION, DIALECT, SAMPLING, Settings, differences
from cardcp.training.hardware import Hardware


def prepare(request: Request, hardware: Hardware) -> Job:
    """Return a job that calibrates or evaluates on the run's own data."""
    job = _job(request, hardware, _inherited(request), training=False)
    run, data = job.run, job.data
    if run.started and run.trained:
        config, record = run.read_config(), run.whole.path / sharing.TRAINED_ON
        data.fingerprint = migration.fingerprint(config, record, data.train_rows, data.fingerprint)
    if run.started and not request.settings["overwrite"]:  # first, as it explains other errors
        job.check_run_matches()
    return _checked(_as_trained(job))


def prepare_training(request: Request, hardware: Hardware) -> Job:
    """Return a job that trains. The data is read afresh, so that any change in it shows."""
    overwrite = request.settings["overwrite"]
    job = _job(request, hardware, _inherited(request, retraining=overwrite), training=True)
    if overwrite or not job.run.started:
        return _checked(job)
    if job.other_settings(job.run) or not job.outdated(job.run):
        job.check_run_matches()
        job = _as_trained(job)
    elif request.settings["run"] is not None:
        job = _job(request, hardware, _inherited(request, retraining=True), training=True)
    return _checked(job)


def prepare_with_input(request: Request, hardware: Hardware, *, calibrating: bool) -> Job:
    """Return a job on the rows of `input=`, to which `data.test` and the file's keys then apply."""
    own = [f"data.{key}" for key in (*DIALECT, "test")]
    run, given = locate(request, hardware), request.settings["data"]
    run.check_trained()
    stored = run.read_config()
    if calibrating and (earlier := _continued(request, run)):
        request = replace(request, settings=request.settings | {"name": earlier.name})
        stored |= _calibration_settings(earlier)
    asked = keys.inherit(stored, request.settings, set(request.named) - set(own))
    preprocessing = storage.read_preprocessing(run.model)
    data = new_rows_class(preprocessing)(
        path=request.settings["input"],
        test=(given["test"] if "data.test" in request.named else 0) if calibrating else None,
        dialect={key: given[key] for key in DIALECT},
        ordered=issubclass(request.registry.cls("method", asked["method"]["kind"]), Online),
    )
    data.preprocessing, data.progress = preprocessing, request.progress
    resolution.place(data, hardware)
    hardware.ranks.first_then_rest(data.setup)
    sharing.check_unseen_rows(data, run.whole)
    settings = resolution.for_use(asked, preprocessing.target, request.registry)
    return _checked(Job(request, settings, [], data, run, hardware))


def new_rows_class(known: Preprocessing) -> type[NewRows]:
    return {"series": NewSeries}.get(known.form, NewRows)


def locate(request: Request, hardware: Hardware) -> RunFolder:
    """Return the run that `run=` names, or else the one that the other keys lead to."""
    if request.settings["run"] is not None:
        return RunFolder.of(request.settings)
    if "data" not in request.named:
        raise CardcpError("Name the trained run's folder with run=.")
    return prepare(replace(request, in_sweep=True), hardware).run


def _continued(request: Request, run: RunFolder) -> Path | None:
    """Return the calibration whose settings are inherited: that of `name=`, or an online one."""
    name, chosen = request.settings["name"], request.settings["calibration"]
    asks_anew = any(key.partition(".")[0] in CALIBRATION for key in request.named)
    if chosen is None and not asks_anew and calibrations_of(run.path, None):
        chosen = LATEST
    if name is not None or chosen is None:
        return next((each for each in calibrations_of(run.path, None) if each.name == name), None)
    (folder,) = calibrations_of(run.path, chosen)
    return folder if "n_updated" in read_calibration(folder)["fitted"] else None


def _inherited(request: Request, retraining: bool = False) -> Settings:
    """Return the request's settings, with those that it does not name taken from `run=`."""
    asked = request.settings
    check_count("seed", asked["seed"], least=0)
    if asked["run"] is None or not (run := RunFolder.of(asked)).started:
        return asked
    stored = run.read_config()
    if retraining:  # choose automatic values again, and take defaults for keys that the run lacks
        stored = keys.left_open(stored, stored["automatic"])
        usual = request.registry.defaults("model", stored["model"]["kind"])
        stored["model"] = keys.updated(usual, keys.flatten(stored["model"]))
    elif "cv_plus" in (stored["method"]["kind"], asked["method"]["kind"]):  # its score differs
        stored = keys.left_open(stored, {"score.kind"} & {*stored["automatic"]})
    if not retraining and asked["name"] is not None:
        stored |= _calibration_settings(_continued(request, run))
    return keys.inherit(stored, asked, request.named)


def _calibration_settings(folder: Path | None) -> Settings:
    described = read_calibration(folder) if folder else {}
    return {key: described[key] for key in (*CALIBRATION, *SAMPLING) if key in described}


def _job(request: Request, hardware: Hardware, asked: Settings, *, training: bool) -> Job:
    """Read the data, and resolve every setting."""
    registry, asked = request.registry, _with_model_for_data(request, asked) | {"input": None}
    shared = sharing.with_source_settings(asked, request.named)
    own = request.named if shared is asked else []  # the source's backbone is resolved already
    trained = (None if training else _own_preprocessing(shared)) or _source_preprocessing(shared)
    loaded, data = resolution.load_data(shared, own, registry, request.progress, hardware, trained)
    settings = resolution.for_training(loaded, data, registry)
    automatic = keys.filled_in(asked, settings)
    job = Job(request, settings, automatic, data, RunFolder.of(settings), hardware)
    if job.source and job.source.trained and data.preprocessing.image:  # decode as that run did
        source = storage.read_preprocessing(job.source.model).source
        data.preprocessing = replace(data.preprocessing, source=source)
    return job


def _with_model_for_data(request: Request, asked: Settings) -> Settings:
    """`data=logits` implies the model `logits`, which no other data may inherit from a run."""
    if request.registry.cls("data", asked["data"]["kind"]) is Logits:
        if "model" in request.named and asked["model"]["kind"] not in ("logits", "prior"):
            raise UnsuitableError("data=logits holds a model's outputs already. Leave out model=.")
        return asked | {"model": {"kind": "logits"}, "backbone": {"kind": "auto"}}
    if asked["model"]["kind"] == "logits" and "model" not in request.named:
        return asked | {key: request.settings[key] for key in ("model", "backbone")}
    return asked


def _own_preprocessing(asked: Settings) -> Preprocessing | None:
    """Return the preprocessing of the trained run in `run=`, if it is for the same table."""
    if asked["run"] is None or not (run := RunFolder.of(asked)).started or not run.trained:
        return None
    config, stored = run.read_config(), storage.read_preprocessing(run.model)
    is_same = not differences(config, config | {"data": asked["data"]})
    return stored if stored.reads_columns and is_same else None


def _source_preprocessing(asked: Settings) -> Preprocessing | None:
    """Return the preprocessing of the run in `model.prior.from`, if it is for the same table."""
    path = asked["model"].get("prior", {}).get("from")
    if path is None or not (run := RunFolder.at(path)).started or not run.trained:
        return None
    stored = storage.read_preprocessing(run.model)
    is_same = run.read_config()["data"]["kind"] == asked["data"]["kind"]
    return stored if stored.reads_columns and is_same else None


def _as_trained(job: Job) -> Job:
    """Read a table again with its trained model's preprocessing, if it was read with another."""
    settings = job.settings | {"run": str(job.run.path)}
    stored = _own_preprocessing(settings)
    if stored is None or stored == job.data.preprocessing or job.mismatches(job.run):
        return job
    progress = job.request.progress
    _, data = resolution.load_data(settings, [], job.registry, progress, job.hardware, stored)
    return replace(job, data=data)


def _checked(job: Job) -> Job:
    """Warn of keys that have no effect, and refuse a sampler or a method that does not fit."""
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
    if not data.preprocessing.image and not data.preprocessing.tensors:
        torch.set_num_threads(job.hardware.threads_for(data.training_numbers))
    return job
