"""From an estimator's arguments to the settings that a command would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cardcp.errors import check_choice, check_count
from cardcp.estimators.conformal import plain_number
from cardcp.runs.by_hand import storable
from cardcp.runs.registry import Registry, is_object
from cardcp.runs.settings import MODEL, SAMPLING, Settings, flatten, updated

COMMAND_ONLY = (".kind", ".from", ".sha256", "._target_")  # endings of keys that Python cannot set
DATA_KEYS = ("data.scaling", "data.validation", "data.discrete", "data.bounds")
LOSS = "model.prior.loss"  # from Python its value is a function or a module
GROUPS = ("model", "prior", "backbone", "denoiser", "schedule")  # names, classes or objects


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `get_params` as values that JSON can hold. A part becomes its class's name."""
    plain = {key: plain_number(value) for key, value in arguments.items()}
    plain |= {group: _kind(group, plain[group]) for group in GROUPS}
    if (listed := plain["categorical"]) is not None:
        plain["categorical"] = [listed] if isinstance(listed, str) else [*map(str, listed)]
    return plain | {key: plain[key] and storable(plain[key]) for key in ("settings", "trainer")}


def training_settings(arguments: Mapping[str, Any], data: Any) -> tuple[Settings, Registry]:
    """Return the settings for the `arguments` of `get_params`, and a registry of the user's parts.

    `data` is a datamodule, a dataset or a name. Settings that depend on the data stay unresolved.
    """
    given = {key: plain_number(value) for key, value in (arguments["settings"] or {}).items()}
    parts = {group: arguments[group] for group in GROUPS} | {"data": data}
    parts |= {group: given.pop(group) for group in (*GROUPS[1:], "sampler") if group in given}
    supplied = {group: part for group, part in parts.items() if not isinstance(part, str)}
    registry = Registry(supplied=supplied)
    settings = registry.compose({group: _kind(group, part) for group, part in parts.items()})
    known = [*flatten({part: settings[part] for part in (*MODEL[:-1], *SAMPLING)})]
    known = [key for key in known if not key.endswith(COMMAND_ONLY)]
    for key in given:
        if key.partition(".")[0] not in (*supplied.keys() - {"data"}, "prior"):
            check_choice("A key of settings", key, [*known, *DATA_KEYS, LOSS])
    for stage in ("prior", "diffusion"):
        if arguments[f"{stage}_epochs"] is not None:
            given[f"model.{stage}.epochs"] = plain_number(arguments[f"{stage}_epochs"])
    own = storable(getattr(parts["denoiser"], "arguments", {}))
    given |= {f"denoiser.{key}": value for key, value in own.items()}
    given |= {"seed": seed_of(arguments["random_state"]), "data.test": 0, "data.calibration": 0}
    given["training.trainer"] = {"max_steps": dict(arguments["trainer"] or {}).get("max_steps")}
    return updated(settings, given), registry


def seed_of(random_state: Any) -> int:
    """Return an integer seed. For None it comes from the system, not NumPy's global state."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return check_count("random_state", plain_number(random_state), least=0)


def _kind(group: str, part: Any) -> str:
    """Return the name under which a part is stored. Nothing is ever imported by it."""
    if isinstance(part, str):
        return part
    name = (type(part) if is_object(part) else part).__name__
    return f"own_{name}" if Registry().has_file(group, name) else name
