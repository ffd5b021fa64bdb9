"""Building an untrained model from its settings, for training and for loading alike."""

from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import nn

from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError, UnsuitableError
from cardcp.models import boosting
from cardcp.models.backbones import ImageBackbone
from cardcp.models.base import Model
from cardcp.models.learner import Learner
from cardcp.models.prior import Prior
from cardcp.networks.members import Members
from cardcp.networks.own import OwnBackbone
from cardcp.networks.series import OwnForecasters, SeriesMLP, Shape
from cardcp.randomness import derive_seed
from cardcp.runs.registry import Registry, copied, is_object
from cardcp.runs.settings import Settings


def new_model(settings: Settings, preprocessing: Preprocessing, registry: Registry) -> Model:
    """Build an untrained model, whose weights depend on the seed alone."""
    keys, seed = dict(settings["model"]), settings["seed"]
    cls, parts = model_class(settings, registry), partial(_part, settings, registry)
    del keys["kind"]
    backbone: Any = partial(BACKBONES[preprocessing.form], settings, registry)
    if settings["prior"]["kind"] != "auto":
        backbone = _learner(settings, registry, preprocessing.task)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        return cls.build(preprocessing, backbone, seed, parts, **registry.instantiate(keys))


def columns_for_prior(settings: Settings, registry: Registry) -> str | None:
    """Return which raw columns a scikit-learn prior gets: `all`, the `inputs`, or None."""
    if settings["prior"]["kind"] == "auto" or _is_preset(settings, registry):
        return None
    learner = _learner(settings, registry, "regression")
    chooses = learner.estimator is None or learner.knows_columns or learner.has_own_code
    return "all" if chooses else "inputs"


def _part(settings: Settings, registry: Registry, group: str, auto: str, **offered: Any) -> Any:
    """Build a part of a model. `auto` is its kind, unless the settings choose one.

    An argument that is null, or has no default, gets its `offered` value or else its default.
    """
    keys = dict(settings[group])
    if keys["kind"] == "auto":
        keys = registry.defaults(group, auto) | {k: v for k, v in keys.items() if v}
        keys["kind"] = auto
    cls = registry.cls(group, keys["kind"])
    for name, parameter in () if is_object(cls) else signature(cls).parameters.items():
        if name in offered and keys.get(name, parameter.default) in (None, Parameter.empty):
            keys[name] = offered[name]
        if name in keys and keys[name] is None and parameter.default is not Parameter.empty:
            del keys[name]
    return registry.build({group: keys}, group)


def _learner(settings: Settings, registry: Registry, task: str) -> Learner:
    if not registry.has("prior", kind := settings["prior"]["kind"]):
        return Learner(None)
    given = registry.cls("prior", kind)
    if Prior in getattr(given, "__mro__", type(given).__mro__):
        raise CardcpError("prior takes a scikit-learn estimator. Give a Prior to cardcp.Card.")
    if is_object(given):
        return Learner(given)  # `Learner.new` copies it
    estimator = _part(settings, registry, "prior", "", task=task)
    return Learner(estimator, _is_preset(settings, registry))


def _is_preset(settings: Settings, registry: Registry) -> bool:
    target = registry.target("prior", settings["prior"]["kind"]) or ""
    return target.startswith(f"{boosting.__name__}.")


def model_class(settings: Settings, registry: Registry) -> type[Model]:
    cls = registry.cls("model", kind := settings["model"]["kind"])
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise CardcpError(f"The model {kind} must be a subclass of cardcp.Model or cardcp.Card.")
    return cls


def size_arguments(settings: Settings, registry: Registry) -> int:
    """Return how many of (inputs, outputs, members) are passed to a table's backbone class.

    An ensemble gets all three. A plain module gets one for each leading argument with no value.
    """
    if is_object(cls := registry.cls("backbone", settings["backbone"]["kind"])):
        return 0
    first = [p for p in signature(cls).parameters.values() if p.kind < p.KEYWORD_ONLY][:3]
    if any(each.kind == each.VAR_POSITIONAL or each.name == "members" for each in first):
        return 3
    return sum(p.default is p.empty and p.name not in settings["backbone"] for p in first)


def _table_backbone(settings: Settings, registry: Registry, *sizes: int) -> nn.Module:
    count, (inputs, outputs, members) = size_arguments(settings, registry), sizes
    new = partial(registry.build, settings, "backbone", *sizes[:count])
    return new() if count == 3 else Members([new() for _ in range(members)], inputs, outputs)


def _image_backbone(settings: Settings, registry: Registry, known: Preprocessing) -> nn.Module:
    keys = dict(settings["backbone"])
    network = image_network(keys.pop("kind"), registry)
    return ImageBackbone(network, known, **registry.instantiate(keys))


def image_network(kind: str, registry: Registry) -> Any:
    given = registry.cls("backbone", kind)
    return (lambda: copied(given)) if is_object(given) else given


def own_module(settings: Settings, registry: Registry, known: Preprocessing) -> nn.Module:
    """Make a user's backbone that reads x as it is.

    A class gets the number of outputs as `outputs` or `num_classes`. Other arguments that have no
    value get the size of x's last axis, and then that number.
    """
    keys = settings["backbone"]
    if is_object(given := registry.cls("backbone", keys["kind"])):
        return copied(given)
    _, *shape = ((known.tensors or {}).get("inputs") or {}).get("", [None])
    named = {name: p for name, p in signature(given).parameters.items() if name not in keys}
    sizes = dict.fromkeys(named.keys() & {"outputs", "num_classes"}, known.outputs)
    unset = [n for n, p in named.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    sizes |= zip([n for n in unset if n not in sizes], [*shape[-1:], known.outputs], strict=False)
    try:
        return registry.build(settings, "backbone", **sizes)
    except TypeError as error:
        raise CardcpError(f"The backbone cannot be made: {error}. Correct its keys.") from error


def _own_backbone(settings: Settings, registry: Registry, known: Preprocessing) -> nn.Module:
    assert known.tensors
    module = own_module(settings, registry, known)
    return OwnBackbone(module, known.outputs, known.tensors["features"])


def _series_backbone(
    settings: Settings, registry: Registry, shape: Shape, members: int
) -> nn.Module:
    """A user's class gets the fields of `Shape` that it takes. A frozen one is not ensembled."""
    if (cls := registry.cls("backbone", kind := settings["backbone"]["kind"])) is SeriesMLP:
        return registry.build(settings, "backbone", shape, members)
    if (registry.target("backbone", kind) or "").startswith("cardcp."):
        raise UnsuitableError(f"backbone={kind} is not for series. Use backbone=auto.")
    named = () if is_object(cls) else signature(cls).parameters.keys() - settings["backbone"].keys()
    sizes = {name: size for name, size in shape._asdict().items() if name in named}
    first = (new := partial(registry.build, settings, "backbone", **sizes))()
    learns = any(parameter.requires_grad for parameter in first.parameters())
    return OwnForecasters([first, *(new() for _ in range(learns * (members - 1)))], shape)


BACKBONES: dict[str, Any] = {
    "table": _table_backbone,
    "images": _image_backbone,
    "tensors": _own_backbone,
    "series": _series_backbone,
}
