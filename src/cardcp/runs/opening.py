"""Opening a stored `Predictor`: a run folder's, or what a `save` wrote."""

from pathlib import Path

from torch import nn

from cardcp import files
from cardcp.conformal.cv_plus import CVPlus
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError
from cardcp.models.base import Model
from cardcp.runs import storage
from cardcp.runs.calibrators import chosen_calibration, load_calibrator
from cardcp.runs.predictor import Predictor
from cardcp.runs.registry import Registry
from cardcp.runs.settings import MODEL, SAMPLING, Settings


def sampling_of(settings: Settings, registry: Registry) -> Sampling:
    return Sampling(registry.build(settings, "sampler"), settings["n_samples"])


def predictor_of(model: Model, settings: Settings, registry: Registry) -> Predictor:
    """Return an uncalibrated predictor, with the sampler of the settings."""
    description = {key: settings[key] for key in (*MODEL, *SAMPLING)}
    sampling = sampling_of(settings, registry)
    return Predictor(model).replaced(sampling=sampling, description=description)


def open_predictor(run: Path, calibration: str | None, registry: Registry) -> Predictor:
    """Only `model/` and `calibration/` are read."""
    if not ((run := files.standing(run)) / "model").is_dir():
        raise CardcpError(f"There is no trained model in {run}. Name a trained run's folder.")
    chosen = chosen_calibration(run, calibration)
    model = storage.load_model(run / "model", registry)
    predictor = predictor_of(model, storage.read_description(run / "model"), registry)
    return predictor if chosen is None else with_calibration(predictor, chosen, registry)


def with_calibration(predictor: Predictor, folder: Path, registry: Registry) -> Predictor:
    """Return a copy with a stored calibration, and the sampler that it was calibrated with."""
    method, calibration = load_calibrator(folder, registry)
    count, whole = method.folds if isinstance(method, CVPlus) else 0, files.standing(folder)
    return predictor.replaced(
        method=method,
        calibration=calibration,
        folds=nn.ModuleList(storage.load_model(whole / f"fold{k}", registry) for k in range(count)),
        sampling=sampling_of(calibration, registry),
        description=predictor.description | {key: calibration[key] for key in SAMPLING},
    )
