"""From an estimator's arguments to the settings that a command would have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cardcp.errors import check_choice, check_count, check_number, warn
from cardcp.estimators.conformal import plain_number
from cardcp.runs import resolution
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.deployed import Deployed
from cardcp.runs.settings import SAMPLING, Settings, select, updated

NOT_OURS = (".kind", ".from", ".sha256")  # keys that only a command can set


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `get_params` gives, as values that JSON can hold."""
    plain = {key: plain_number(value) for key, value in arguments.items()}
    if (listed := plain["categorical"]) is not None:
        plain["categorical"] = [listed] if isinstance(listed, str) else [*map(str, listed)]
    if plain["settings"] is not None:
        plain["settings"] = {key: plain_number(value) for key, value in plain["settings"].items()}
    return plain


def training_settings(arguments: Mapping[str, Any], catalogue: Catalogue) -> Settings:
    """Take `plain_arguments`. What depends on the data is left open."""
    given = dict(arguments["settings"] or {})
    kinds: Any = {group: given.pop(group) for group in ("backbone", "sampler") if group in given}
    settings = catalogue.compose({"model": arguments["model"], **kinds})
    known = select(settings, ("model", "backbone", *SAMPLING)) | {"data.scaling": None}
    for key in given:
        check_choice("A key of settings", key, [key for key in known if not key.endswith(NOT_OURS)])
    for stage in ("prior", "diffusion"):
        if arguments[f"{stage}_epochs"] is not None:
            given[f"model.{stage}.epochs"] = arguments[f"{stage}_epochs"]
    given["seed"] = _seed(arguments["random_state"])
    return resolution.with_scaling(updated(settings, given), catalogue)


def calibration_settings(
    deployed: Deployed, alpha: float, method: str, score: str, options: Mapping[str, Any]
) -> Settings:
    catalogue, task = deployed.catalogue, deployed.model.preprocessing.task
    settings = catalogue.compose({"method": method, "score": score})
    homes = {key: f"{group}.{key}" for group in ("method", "score") for key in settings[group]}
    homes = {key: home for key, home in homes.items() if key != "kind"} | {"empty": "empty"}
    given = {"alpha": check_number("alpha", plain_number(alpha), below=1)}
    for name, value in options.items():
        given[homes[check_choice("An option", name, homes)]] = plain_number(value)
    own = {key: deployed.settings[key] for key in ("model", "seed", *SAMPLING)}
    settings = resolution.for_use(updated(settings | own, given), task, catalogue)
    if idle := [key for key in given if key not in select(settings, settings)]:
        warn(f"This method and score do not use {', '.join(idle)}.")
    return settings


def _seed(random_state: Any) -> int:
    """None draws from the system, so that NumPy's global state stays as it is."""
    if random_state is None:
        random_state = np.random.RandomState()
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return check_count("random_state", random_state, least=0)
