"""Saving and loading a `Card` that a user built from its parts, and that has no settings."""

import json
from collections.abc import Mapping
from typing import Any

from cardcp.data.preprocessing import Preprocessing
from cardcp.denoisers.mixture import MixtureDenoiser
from cardcp.denoisers.mlp import MLPDenoiser
from cardcp.errors import CardcpError
from cardcp.models.base import Model
from cardcp.models.card import Card
from cardcp.models.prior import Prior
from cardcp.runs.registry import Registry, copied, is_object
from cardcp.runs.settings import Settings

KIND = "by_hand"
SAMPLER = {"kind": "closed_form", "steps": 16}  # the settings of `Card`'s default sampler
DENOISERS = {"MLPDenoiser": MLPDenoiser, "MixtureDenoiser": MixtureDenoiser}


def described(card: Model) -> Settings:
    """Return settings to store. A part of the user's own is recorded only by its class's name."""
    if not isinstance(card, Card):
        raise CardcpError(f"A {type(card).__name__} made by hand cannot be saved. Use a Card.")
    denoiser = type(card.denoiser)
    kind = denoiser.__name__ if denoiser in DENOISERS.values() else f"own_{denoiser.__name__}"
    return {
        "model": {"kind": KIND, "inputs": card.prior.inputs, "class": _own(card, Card)},
        "prior": {"kind": _own(card.prior, Prior) or "auto"},
        "backbone": {"kind": f"own_{type(card.prior.network).__name__}"},
        "denoiser": {"kind": kind, **storable(card.denoiser.arguments)},
        "schedule": {"kind": "own"},
        "seed": card.seed,
    }


def rebuilt(settings: Settings, known: Preprocessing, given: Registry) -> Card:
    """Return an untrained card. The network, and any other part of the user's, must be supplied."""

    def part(group: str, *args: Any, **keys: Any) -> Any:
        if group not in given.supplied:
            raise CardcpError(
                f"This model was made by hand, and no code is stored. Pass its {group}, or one "
                f"like it, to load as {group}_class=."
            )
        found = given.supplied[group]
        return copied(found) if is_object(found) else found(*args, **keys)

    target, model, keys = known.target, settings["model"], dict(settings["denoiser"])
    own = DENOISERS.get(keys.pop("kind"))
    denoiser = own(**keys) if own else part("denoiser", **keys)
    if settings["prior"]["kind"] == "auto":
        prior = Prior(target, part("backbone"), model["inputs"])
    else:
        prior = part("prior")
    parts = target, prior, denoiser, part("schedule"), settings["seed"]
    return part("model", *parts) if model["class"] else Card(*parts)


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that JSON can hold. NumPy's numbers become Python's."""
    kept = {}
    for key, value in values.items():
        try:
            kept[key] = json.loads(json.dumps(value.item() if hasattr(value, "dtype") else value))
        except (TypeError, ValueError, RuntimeError):
            continue
    return kept


def _own(part: object, ours: type) -> str | None:
    return None if type(part) is ours else f"own_{type(part).__name__}"
