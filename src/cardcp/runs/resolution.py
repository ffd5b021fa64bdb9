"""Filling in the settings that are `auto` or null, from the model and the data."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from cardcp.data.base import Data
from cardcp.data.images.base import ImageData
from cardcp.data.images.table import ImageTable
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.sources import seeded
from cardcp.data.survey import EPOCHS
from cardcp.data.tabular import keep_given
from cardcp.data.target_keys import is_discrete, with_bounds
from cardcp.data.torch_data import TorchData
from cardcp.data.user_table import UserTable
from cardcp.errors import UnsuitableError
from cardcp.models import budget, card_paper
from cardcp.models.backbones import resolve_backbone
from cardcp.models.base import Model
from cardcp.models.budget import PAPERS_BACKBONES
from cardcp.models.card import Card
from cardcp.models.card_paper import CardPaper
from cardcp.models.prior_only import PriorOnly
from cardcp.networks.images.base import ImageNetwork
from cardcp.networks.mlp import MLP
from cardcp.networks.own import feature_width
from cardcp.progress import Progress
from cardcp.runs.building import (
    columns_for_prior,
    image_network,
    model_class,
    own_module,
    size_arguments,
)
from cardcp.runs.registry import Registry, is_object
from cardcp.runs.settings import CONTEXT, DIALECT, PARTS, Settings, flatten, updated
from cardcp.targets import Target
from cardcp.training.hardware import Hardware
from cardcp.training.trainer import trainer_maker

# Keys under `data` that apply to any class, after its setup.
APPLIED = ("validation", "discrete", "bounds")


def load_data(
    asked: Settings,
    named: list[str],
    registry: Registry,
    progress: Progress,
    hardware: Hardware,
    trained: Preprocessing | None = None,
) -> tuple[Settings, Data]:
    """Read and split the data, and return it with the settings that had to be resolved for that.

    Given a `trained` model's preprocessing, a table is read with that, and none is fitted.
    """
    for key in ("root", "path"):  # the run must find them from any working directory
        if asked["data"][key] is not None:
            asked = updated(asked, {f"data.{key}": str(Path(asked["data"][key]).absolute())})
    if isinstance(shift := asked["method"].get("shift"), str):
        asked = updated(asked, {"method.shift": str(Path(shift).absolute())})
    asked = _with_scaling(asked, registry)
    asked, data = _new_data(asked, registry)
    data.progress, data.stored_preprocessing = progress, trained
    place(data, hardware)
    keep_given(data, columns_for_prior(asked, registry))
    if isinstance(data, TorchData):
        asked = _set_up_torch_data(asked, named, registry, data, hardware)
    else:  # the first rank downloads and checks any files
        asked = hardware.ranks.first_then_rest(lambda: _set_up(asked, named, registry, data))
    applied = {key: asked["data"].get(key) for key in _applied(type(data))}
    if not trained and (bounds := applied.get("bounds")) is not None:
        data.preprocessing = with_bounds(data, bounds)
    if asked["data"]["scaling"] == "none":
        data.preprocessing = card_paper.unscaled(data.preprocessing)
    if not trained and is_discrete(data, applied.get("discrete", False)):
        data.preprocessing = replace(data.preprocessing, discrete=True)
    if share := asked["data"].get("validation"):
        data.set_aside(share)
    shares = {"data.task": data.task, "data.test": data.test, "data.calibration": data.calibration}
    return updated(asked, shares), data


def place(data: Data, hardware: Hardware) -> None:
    data.job_ranks, data.job_device = hardware.ranks, hardware.device
    data.batch_loading = hardware.loading


def _set_up(asked: Settings, named: list[str], registry: Registry, data: Any) -> Settings:
    """A backbone for images is resolved first, as it decides if training rows are needed."""
    if isinstance(data, ImageData) or getattr(data, "form", None) == "pixels":
        asked = _with_image_backbone(asked, named, registry, data)
        backbone = asked["backbone"]
        bare = model_class(asked, registry) is PriorOnly
        data.comes_trained = backbone["head"] != "new"
        data.learns = not (bare and backbone["mode"] == "frozen" and data.comes_trained)
        if backbone["mirror"] is None:
            asked = updated(asked, {"backbone.mirror": data.learns and "flip" in data.augment})
    data.setup()
    return asked


def _set_up_torch_data(
    asked: Settings, named: list[str], registry: Registry, data: TorchData, hardware: Hardware
) -> Settings:
    """Tell the data which kind of backbone reads its x, and try a user's backbone on one batch."""
    steps = asked["training"].get("trainer", {}).get("max_steps") or -1
    data.trainer = trainer_maker(hardware)(max_steps=steps)
    kind = asked["backbone"]["kind"]
    if not model_class(asked, registry).reads_any_x or asked["prior"]["kind"] != "auto":
        data.backbone = "tables"
    elif kind != "auto" and not _reads_images(registry, kind):
        data.backbone = "tables" if registry.cls("backbone", kind) is MLP else "own"
    asked = _set_up(asked, named, registry, data)
    if (known := data.preprocessing).tensors:
        with torch.random.fork_rng([]):
            module = own_module(_resolved(asked, {}, registry), registry, known)
            known.tensors["features"] = feature_width(module, *data.example, known.outputs)
    return asked


def _new_data(asked: Settings, registry: Registry) -> tuple[Settings, Data]:
    """Return the data, and the settings without the keys that it has no use for."""
    given, kind = asked["data"], asked["data"]["kind"]
    cls, shared = registry.cls("data", kind), {field.name for field in fields(Data)}
    if cls is UserTable and given.get("image") is not None:
        cls = ImageTable
    if isinstance(cls, Data):
        return asked, replace(cls, **{key: given[key] for key in shared & given.keys()})
    own = registry.keys("data", given)
    keys = {key: value for key, value in given.items() if key not in DIALECT or key in own}
    if not registry.has_file("data", kind):
        keys = {k: v for k, v in keys.items() if k in {*own, *shared, *APPLIED}}
    later = ("kind", *_applied(cls))
    passed = registry.instantiate({k: v for k, v in keys.items() if k not in later})
    if isinstance(cls, type) and issubclass(cls, Data):
        return asked | {"data": keys}, cls(**passed)
    if not is_object(cls):
        own_keys = {*passed} - shared | {"root", "path"} & {*own}
        with seeded(0):  # so that random rows are the same on every rank, and in every command
            cls = cls(**{key: value for key, value in passed.items() if key in own_keys})
    ours = {key: value for key, value in passed.items() if key in shared}
    return asked | {"data": keys}, TorchData(given=cls, **ours)


def _applied(cls: Any) -> list[str]:
    return [key for key in APPLIED if key not in getattr(cls, "applies_itself", ())]


def _with_scaling(asked: Settings, registry: Registry) -> Settings:
    """Resolve the keys under `data` whose defaults depend on the model."""
    model, given = model_class(asked, registry), asked["data"]
    scaling = "plain" if asked["backbone"]["kind"] in PAPERS_BACKBONES else model.scaling
    usual: dict[str, Any] = {"scaling": scaling, "augment": ["move", "flip"]}
    usual |= card_paper.for_data(given["kind"]) if model is CardPaper else {}
    return asked | {"data": given | {k: v for k, v in usual.items() if given.get(k, 0) is None}}


def for_training(asked: Settings, data: Data, registry: Registry) -> Settings:
    """Resolve every remaining `auto` and null, for a model that is to train on this data."""
    model = model_class(asked, registry)
    if not issubclass(model, Card):
        asked = asked | {part: {"kind": "auto"} for part in ("denoiser", "schedule")}
    if not issubclass(model, Card | PriorOnly):
        asked = asked | {"prior": {"kind": "auto"}}
    if (task := data.preprocessing.task) not in model.tasks:
        raise UnsuitableError(f"model={asked['model']['kind']} is not for {task}. Use model=card.")
    automatic = _for_use(asked, model, data.preprocessing.target) | model.automatic(asked, data)
    if asked["prior"]["kind"] != "auto":  # its members are folds, and there is no network
        automatic |= {
            "model.prior.members": 5,
            "model.prior.neighbours": 0,
            "model.prior.tiles": None,
            "model.prior.trees": None,
            "backbone.kind": "auto",
        }
    if asked["prior"]["kind"] == "lightgbm":
        automatic["prior.num_leaves"] = budget.leaves(data)
    endless = {"model.prior.epochs": EPOCHS} if data.is_endless else {}
    settings = _resolved(asked, automatic | endless, registry)
    kind = settings["backbone"]["kind"]
    if kind == "auto" or not data.preprocessing.features:
        return settings
    if _reads_images(registry, kind):
        raise UnsuitableError(f"backbone={kind} is for images. Use backbone=auto.")
    if "model.prior.members" in automatic and size_arguments(settings, registry) < 3:
        return _resolved(asked, automatic | budget.plain_module(asked, data) | endless, registry)
    return settings


def for_use(asked: Settings, target: Target, registry: Registry) -> Settings:
    """Resolve the sampler and the calibration of a model that is trained already."""
    return _resolved(asked, _for_use(asked, model_class(asked, registry), target), registry)


def _resolved(asked: Settings, automatic: Mapping[str, Any], registry: Registry) -> Settings:
    """Replace each `auto` kind, and each null that has an `automatic` value, by dotted key.

    Keys that the choice does not have are dropped.
    """
    settings = dict(asked)
    for group in PARTS:
        given = asked[group]
        if group == "data" or given.get("head"):  # resolved before the data was split
            continue
        kind = automatic.get(f"{group}.kind", "auto") if given["kind"] == "auto" else given["kind"]
        own = registry.keys(group, given | {"kind": kind})
        if group == "prior" and kind != "auto" and registry.has_file(group, kind):
            own = given  # a library has too many parameters for its file to list
        elif group == "model":
            own = {key: value for key, value in given.items() if key in own}
        elif group == "method":  # kept, so that a method that cannot use them refuses them
            own = own | {key: given[key] for key in CONTEXT if given.get(key) is not None}
        chosen = {key: given[key] for key in own if given.get(key) is not None}
        settings[group] = own | chosen | {"kind": kind}
    nulls = [key for key, value in flatten(settings).items() if value is None]
    return updated(settings, {key: automatic[key] for key in nulls if key in automatic})


def _for_use(asked: Settings, model: type[Model], target: Target) -> dict[str, Any]:
    score = target.default_score(model.gives_distribution and asked["method"]["kind"] != "cv_plus")
    return {"sampler.kind": model.sampler, "score.kind": score, "n_samples": target.n_samples}


def _with_image_backbone(
    asked: Settings, named: list[str], registry: Registry, data: Any
) -> Settings:
    model, given = model_class(asked, registry), asked["backbone"]
    if not model.reads_any_x:
        raise UnsuitableError(f"model={asked['model']['kind']} is for tables. Use model=card.")
    is_named = any(key.startswith("backbone.") for key in named)
    if given.get("head") and not is_named:  # a run has resolved it already
        return asked
    if given["kind"] == "auto":
        usual = {"kind": "timm"} if given.get("name") else model.image_backbone(data.collection)
        given = given | usual
    kind = given["kind"]
    if registry.cls("backbone", kind) is MLP:
        raise UnsuitableError(f"backbone={kind} is for tables. Use backbone=auto.")
    shared = {"weights": "none", "mode": "auto", "size": None, "mirror": None}
    defaults = shared | registry.keys("backbone", given)
    keys = {key: usual if given.get(key) is None else given[key] for key, usual in defaults.items()}
    del keys["kind"]
    resolved = resolve_backbone(image_network(kind, registry), keys, data.collection)
    return asked | {"backbone": {"kind": kind, **resolved}}


def _reads_images(registry: Registry, kind: str) -> bool:
    cls = registry.cls("backbone", kind)
    return isinstance(cls, type) and issubclass(cls, ImageNetwork)
