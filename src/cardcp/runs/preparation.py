"""From a request to a job. Everything that can be checked is, and nothing is written to a run."""

from contextlib import suppress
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
from cardcp.runs.job import Job, Request
from cardcp.runs.pipeline import sampling_of
from cardcp.runs.settings import (
    CALIBRATION,
    DIALECT,
    SAMPLING,
    SOURCE,
    TRAINING,
    Settings,
    differences,
)
from cardcp.training.hardware import Hardware

FIXED_IN_FORMAT_1 = {"data.augment": ["move", "flip"], "model.diffusion.timesteps": 1000}


def prepare(request: Request, hardware: Hardware, *, retraining: bool = False) -> Job:
    """Return a job on the run's own data."""
    registry, named = request.registry, request.named
    asked: Settings = _with_inherited(request, retraining) | {"input": None}
    if registry.cls("data", asked["data"]["kind"]) is Logits:
        if "model" in named and asked["model"]["kind"] not in ("logits", "prior"):
            raise UnsuitableError("data=logits holds a model's outputs already. Leave out model=.")
        asked = asked | {"model": {"kind": "logits"}, "backbone": {"kind": "auto"}}
    elif asked["model"]["kind"] == "logits" and "model" not in named:
        asked = asked | {key: request.settings[key] for key in ("model", "backbone")}

    job = _resolved(request, hardware, asked, retraining)
    if not retraining and (earlier := _format_1_run(job)):
        stored = earlier.read_config()
        kept = {
            k: v
            for k, v in keys.select(stored, (*TRAINING, *SAMPLING)).items()
            if k in job.automatic
        }
        kept |= {"model": stored["model"], "backbone": stored["backbone"], "run": str(earlier.path)}
        asked = keys.updated(asked, kept)
        job = _resolved(request, hardware, asked, retraining)
    data = job.data
    if job.source and job.source.trained and data.preprocessing.image:  # f_φ reads them as it did
        source = storage.read_preprocessing(job.source.model).source
        data.preprocessing = replace(data.preprocessing, source=source)
    if job.run.started and not request.settings["overwrite"]:  # which explains any later fault
        job.check_run_matches()
    return _checked(job)


def prepare_with_input(request: Request, hardware: Hardware, *, calibrating: bool) -> Job:
    """Return a job on new labelled rows. The keys on how to read and split data are about them."""
    own = [f"data.{key}" for key in (*DIALECT, "test")]
    run, given = locate(request, hardware), request.settings["data"]
    run.check_trained()
    stored = run.read_config()
    if calibrating and (earlier := _continued(request, run)):
        request = replace(request, settings=request.settings | {"name": earlier.name})
        described = files.read_json(earlier / DESCRIPTION)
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
    sharing.mind_known_rows(data, run)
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
    return folder if "n_updated" in files.read_json(folder / DESCRIPTION)["fitted"] else None


def _resolved(request: Request, hardware: Hardware, asked: Settings, retraining: bool) -> Job:
    shared = sharing.with_source_settings(asked, request.named)
    own = request.named if shared is asked else []  # a backbone that is taken over is resolved
    trained, registry = _read_by_format_1(shared, retraining), request.registry
    loaded, data = resolution.load_data(shared, own, registry, request.progress, trained)
    settings = resolution.for_training(loaded, data, registry)
    automatic = keys.filled_in(asked, settings)
    return Job(request, settings, automatic, data, RunFolder.of(settings), hardware)


def _format_1_run(job: Job) -> RunFolder | None:
    """Return the run that format 1 made for this command line, though defaults have changed."""
    settings, folder = job.settings, job.run.path
    for path in () if settings["run"] else sorted(folder.parent.glob(f"{folder.name[:-8]}*")):
        with suppress(CardcpError, OSError):  # another run's damage is not this job's
            stored = RunFolder(path).read_config()
            flat = keys.flatten(stored)
            fixed = {key for key, value in FIXED_IN_FORMAT_1.items() if flat.get(key) == value}
            chosen = {
                k for k in job.automatic if k in {*stored["automatic"], *fixed} or k not in flat
            }
            old, new = (
                keys.select(each, TRAINING, {*SOURCE, *chosen}) for each in (stored, settings)
            )
            if stored["format_version"] == 1 and old == new:
                return RunFolder(path)
    return None


def _read_by_format_1(asked: Settings, retraining: bool) -> Preprocessing | None:
    """Return the preprocessing of the run, or of its f_φ's, if today's might differ from it."""
    source = asked["model"].get("prior", {}).get("from")
    for path in (None if retraining else asked["run"], source):
        if path is not None and (run := RunFolder.at(path)).trained and run.started:
            same = not differences(run.read_config(), run.read_config() | {"data": asked["data"]})
            if storage.read_description(run.model)["format_version"] == 1 and (
                same or path == source
            ):
                return storage.read_preprocessing(run.model)
    return None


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
    elif "cv_plus" in (stored["method"]["kind"], asked["method"]["kind"]):  # it has its own default
        stored = keys.left_open(stored, {"score.kind"} & {*stored["automatic"]})
    return keys.inherit(stored, asked, request.named)
