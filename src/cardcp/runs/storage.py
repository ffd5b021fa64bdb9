"""Models and results on disk: JSON and safetensors, so that loading runs no code."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cardcp import files
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.schedule import Schedule
from cardcp.errors import CardcpError
from cardcp.models import boosting
from cardcp.models.backbones import ImageBackbone
from cardcp.models.base import Model
from cardcp.models.card import Card
from cardcp.models.learner import Learner
from cardcp.networks.members import Members
from cardcp.randomness import derive_seed
from cardcp.report.run_results import Result
from cardcp.runs import migration
from cardcp.runs.calibrators import DESCRIPTION
from cardcp.runs.registry import Registry, is_object
from cardcp.runs.settings import MODEL, SAMPLING, Settings
from cardcp.runs.tensors import read_tensors, write_tensors

DESCRIBED, WEIGHTS = "model.json", "weights.safetensors"
OWN_SCHEDULE = "alpha_bar"  # stored among the weights, so that it opens without its class


def new_model(settings: Settings, preprocessing: Preprocessing, registry: Registry) -> Model:
    """Build an untrained model, whose weights depend on the seed alone."""
    keys, seed = dict(settings["model"]), settings["seed"]
    cls = model_class(settings, registry)
    backbone: Any = partial(
        _image_backbone if preprocessing.image else _table_backbone, settings, registry
    )
    if settings["prior"]["kind"] != "auto":
        backbone = _learner(settings, registry, preprocessing.task)
    parts, _ = partial(registry.part, settings), keys.pop("kind")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        return cls.build(preprocessing, backbone, seed, parts, **registry.instantiate(keys))


def columns_for_prior(settings: Settings, registry: Registry) -> str | None:
    """Return which raw columns an estimator as f_φ is given: `all`, the `inputs`, or none."""
    if settings["prior"]["kind"] == "auto" or _is_preset(settings, registry):
        return None
    learner = _learner(settings, registry, "regression")
    chooses = learner.estimator is None or learner.knows_columns or learner.has_own_code
    return "all" if chooses else "inputs"


def _learner(settings: Settings, registry: Registry, task: str) -> Learner:
    if not registry.has("prior", kind := settings["prior"]["kind"]):
        return Learner(None)
    if is_object(given := registry.cls("prior", kind)):
        return Learner(given)  # `Learner.new` copies it
    return Learner(registry.part(settings, "prior", "", task=task), _is_preset(settings, registry))


def _is_preset(settings: Settings, registry: Registry) -> bool:
    target = registry.target("prior", settings["prior"]["kind"]) or ""
    return target.startswith(f"{boosting.__name__}.")


def model_class(settings: Settings, registry: Registry) -> type[Model]:
    cls = registry.cls("model", kind := settings["model"]["kind"])
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise CardcpError(f"The model {kind} must be a subclass of cardcp.Model or cardcp.Card.")
    return cls


def size_arguments(settings: Settings, registry: Registry) -> int:
    """Return how many of a table's inputs, outputs and members its backbone takes.

    An ensemble takes all three. A plain module takes those of the first two that have no value.
    """
    if is_object(cls := registry.cls("backbone", settings["backbone"]["kind"])):
        return 0
    first = [p for p in signature(cls).parameters.values() if p.kind < p.KEYWORD_ONLY][:3]
    if any(each.kind == each.VAR_POSITIONAL or each.name == "members" for each in first):
        return 3
    return sum(p.default is p.empty and p.name not in settings["backbone"] for p in first)


def _table_backbone(settings: Settings, registry: Registry, *sizes: int) -> nn.Module:
    if (count := size_arguments(settings, registry)) == 3:
        return registry.build(settings, "backbone", *sizes)
    given, (inputs, outputs, members) = (
        registry.cls("backbone", settings["backbone"]["kind"]),
        sizes,
    )
    new = partial(registry.build, settings, "backbone", *sizes[:count])
    return Members(
        [copy.deepcopy(given) if is_object(given) else new() for _ in range(members)],
        inputs,
        outputs,
    )


def _image_backbone(settings: Settings, registry: Registry, known: Preprocessing) -> nn.Module:
    keys = dict(settings["backbone"])
    return ImageBackbone(
        image_network(keys.pop("kind"), registry), known, **registry.instantiate(keys)
    )


def image_network(kind: str, registry: Registry) -> Any:
    given = registry.cls("backbone", kind)
    return (lambda: copy.deepcopy(given)) if is_object(given) else given


def save_model(folder: Path, model: Model, settings: Settings) -> None:
    """Write `model.json` and `weights.safetensors`. The folder appears whole."""
    description = {key: settings[key] for key in (*MODEL, *SAMPLING)}
    description |= {
        "preprocessing": asdict(model.preprocessing),
        "metrics": model.validation_metrics,
    }
    weights = model.state_dict()
    if isinstance(model, Card) and not Registry().has_file(
        "schedule", settings["schedule"]["kind"]
    ):
        weights[OWN_SCHEDULE] = model.denoiser.schedule.alpha_bar
    with files.atomic(folder) as scratch:
        files.write_json(
            scratch / DESCRIBED, {"format_version": files.FORMAT_VERSION} | description
        )
        write_tensors(scratch / WEIGHTS, weights)


def read_description(folder: Path) -> dict[str, Any]:
    """Return the content of `model.json`."""
    stored = files.check_version(folder / DESCRIBED, files.read_json(folder / DESCRIBED))
    try:
        return migration.model(stored, folder / WEIGHTS)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error


def read_preprocessing(folder: Path) -> Preprocessing:
    try:
        return Preprocessing.restored(read_description(folder)["preprocessing"])
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error


def read_weights(folder: Path, model: Model) -> dict[str, Tensor]:
    """Return the stored weights, in the form that `model` loads."""
    return migration.weights(read_tensors(folder / WEIGHTS), read_description(folder), model)


def load_model(folder: Path, registry: Registry) -> Model:
    """Open what `save_model` wrote, in evaluation mode."""
    description, known = read_description(folder), read_preprocessing(folder)
    weights = read_tensors(folder / WEIGHTS)
    if OWN_SCHEDULE in weights and description["schedule"]["kind"] != "auto":
        own = {"schedule": Schedule(weights.pop(OWN_SCHEDULE))}
        registry = replace(registry, supplied={**registry.supplied, **own})
    try:
        model = new_model(description, known, registry)
    except (KeyError, TypeError) as error:
        raise files.damaged(folder / DESCRIBED, repr(error)) from error
    try:
        model.load_state_dict(migration.weights(weights, description, model))
    except RuntimeError as error:
        raise files.damaged(folder / WEIGHTS, f"it does not fit {DESCRIBED}") from error
    model.validation_metrics = description["metrics"]
    return model.eval()


def save_result(folder: Path, metrics: Mapping[str, Any], rows: Mapping[str, Tensor]) -> None:
    """Write the metrics of each test row, then `metrics.json`, which marks the work as done."""
    write_tensors(folder / "rows.safetensors", rows)
    files.write_json(folder / "metrics.json", metrics)


def load_result(folder: Path, name: str) -> Result:
    rows = {key: value.numpy() for key, value in read_tensors(folder / "rows.safetensors").items()}
    metrics = files.read_json(folder / "metrics.json")
    if not metrics.get("fell_back") or not (folder / DESCRIPTION).exists():
        return Result(name, metrics, rows)
    return Result(name, metrics, rows, files.read_json(folder / DESCRIPTION)["fitted"]["fell_back"])
