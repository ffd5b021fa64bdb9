"""Settings as plain nested dicts, from what was asked for to what a run is made with.

Each config group is a dict whose `kind` names the choice: `data=yacht` gives `data.kind: yacht`.
Settings name a class only where the user gave a `_target_`. The registry finds the class of a
kind, so that nothing stored in a run is imported, and classes can move without breaking runs.
"""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

Settings = dict[str, Any]

PARTS = ("data", "model", "prior", "backbone", "denoiser", "schedule", "sampler", "method", "score")
MODEL = ("model", "prior", "backbone", "denoiser", "schedule", "seed")  # these build it
# These decide what is trained. `training` has the Trainer's arguments and callbacks that affect it.
TRAINING = ("data", *MODEL, "training")
CONTEXT = ("by", "weights", "shift")  # keys under `method` that say what to read beside the rows
SAMPLING = ("sampler", "n_samples")
CALIBRATION = ("method", "score", "alpha", "empty")
SOURCE = ("data.root", "data.url", "data.sha256", "data.file", "data.members")  # not hashed
MOVABLE = ("data.path", "backbone.weights", "model.prior.from")  # a hash says if they changed
DIALECT = frozenset(("separator", "decimal", "encoding", "header", "sheet", "dayfirst", "missing"))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def updated(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a copy with new values, given by dotted key."""
    settings = copy.deepcopy(settings)
    for key, value in values.items():
        *parents, last = key.split(".")
        node = settings
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return settings


def select(settings: Settings, parts: Iterable[str], without: Iterable[str] = ()) -> dict[str, Any]:
    """Return some top-level parts by dotted key, for hashing or comparing.

    A null, or a kind that is `auto`, counts as a key that was left out.
    """
    flat, without = flatten({part: settings[part] for part in parts}), set(without)
    without |= {key for key, value in flat.items() if key.endswith(".kind") and value == "auto"}
    return {key: value for key, value in flat.items() if value is not None and key not in without}


def digest(values: Mapping[str, Any], length: int) -> str:
    """Return a short hash of settings, in which 0 and 0.0 are the same."""
    same = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in values.items()}
    return hashlib.sha256(json.dumps(same, sort_keys=True).encode()).hexdigest()[:length]


def filled_in(asked: Settings, resolved: Settings) -> list[str]:
    """Return the keys whose values were chosen automatically."""
    before = flatten(asked)
    changed = [key for key, value in flatten(resolved).items() if before.get(key) != value]
    return [key for key in changed if before.get(key) in (None, "auto")]


def left_open(settings: Settings, keys: Iterable[str]) -> Settings:
    """Set keys that `filled_in` gave back to `auto` or null, so that they are chosen again."""
    return updated(
        settings, {k: "auto" if k.endswith((".kind", ".task", ".mode")) else None for k in keys}
    )


def inherit(stored: Settings, asked: Settings, named: Iterable[str]) -> Settings:
    """Return a run's settings, except for the keys and groups `named` on the command line.

    What belongs to one launch, such as the trainer and the logger, is never inherited.
    """
    settings = asked | {part: stored[part] for part in (*TRAINING, *SAMPLING, *CALIBRATION)}
    settings["training"] = asked["training"] or stored["training"]
    for key in sorted({key.removesuffix("._target_") for key in named}):
        if key.partition(".")[0] in ("trainer", "callbacks", "logger"):
            continue
        if not isinstance(asked.get(key), dict):
            values = flatten(asked).items()
            settings = updated(settings, {k: v for k, v in values if f"{k}.".startswith(f"{key}.")})
        elif asked[key]["kind"] != settings[key]["kind"]:
            settings[key] = asked[key]
    return settings


def differences(stored: Settings, wanted: Settings, automatic: Iterable[str] = ()) -> list[str]:
    """Say how a run's training settings differ from those wanted. Data may have moved.

    A key that the run left null is no difference if its wanted value is `automatic`.
    """
    old, new = (select(each, TRAINING, [*SOURCE, *MOVABLE]) for each in (stored, wanted))
    if "backbone.sha256" not in old | new:  # the weights are a word such as none, and not a file
        old["backbone.weights"], new["backbone.weights"] = (
            each["backbone"].get("weights") for each in (stored, wanted)
        )
    unused = {key for key in automatic if old.get(key) is None}
    keys = [key for key in old | new if old.get(key) != new.get(key) and key not in unused]
    kinds = [key for key in keys if key.endswith(".kind")]  # these explain all the others
    unset = "auto" if kinds else None
    return [
        f"{key.removesuffix('.kind')} is {old.get(key, unset)} there and {new.get(key, unset)} here"
        for key in kinds or keys
    ]
