"""Labels under which runs are averaged. Runs that differ in more than split and seed get others."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cardcp.report.sweep.results import data_label
from cardcp.runs.settings import SAMPLING, SOURCE, Settings, digest, select

MOST_KEYS = 3  # in a label
# These say how a model trains, not what it is evaluated on.
RECIPE = ("data.scaling", "data.augment", "data.validation", "data.discrete", "data.bounds")

Variant = dict[str, Any]


def labels(configs: Sequence[Settings]) -> list[tuple[str, str]]:
    """Return each run's data label and model label. Models on one data label can be compared."""
    data = _told_apart(
        configs, [data_label(c) for c in configs], [""] * len(configs), _data_variant
    )
    models = _told_apart(configs, [_model_label(c) for c in configs], data, _model_variant)
    return list(zip(data, models, strict=True))


def _model_label(config: Settings) -> str:
    model, backbone = config["model"]["kind"], config["backbone"]
    usual = "backbone.kind" in config["automatic"] or backbone["kind"] == "auto"
    return model if usual else f"{model} {backbone.get('name') or backbone['kind']}"


def _data_variant(config: Settings) -> Variant:
    variant = select(config, ["data"], [*SOURCE, *RECIPE, "data.split", "data.path"])
    return variant | {"fingerprint": re.split("[+-]", str(config["fingerprint"]))[0]}  # its hash


def _model_variant(config: Settings) -> Variant:
    variant = select(
        config,
        ("model", "prior", "backbone", "denoiser", "schedule", "training", *SAMPLING),
        ["model.prior.sha256"],
    )
    variant |= {key: value for key, value in select(config, ["data"]).items() if key in RECIPE}
    if config.get("sources"):  # of parts that were edited between the splits
        variant["fingerprint"] = config["sources"]
    if config["data"].get("group"):  # splits differ in their numbers of rows, and so in epochs
        variant |= {key: "auto" for key in config["automatic"] if key in variant}
    if variant.get("model.prior.from"):  # another run for each split
        variant["model.prior.from"] = "a run"
    return variant


def _told_apart(
    configs: Sequence[Settings],
    names: Sequence[str],
    scopes: Sequence[str],
    variant_of: Callable[[Settings], Variant],
) -> list[str]:
    """Add to a name the keys in which its runs within one scope differ, or failing that a hash."""
    variants, groups = [variant_of(config) for config in configs], defaultdict(list)
    for i, key in enumerate(zip(scopes, names, strict=True)):
        groups[key].append(i)
    told = list(names)
    for group in groups.values():
        keys = dict.fromkeys(key for i in group for key in variants[i])
        differing = [key for key in keys if len({repr(variants[i].get(key)) for i in group}) > 1]
        codes = defaultdict(set)
        for i in group:
            told[i] = " ".join([names[i], *_chosen(configs[i], variants[i], differing)])
            codes[told[i]].add(digest(variants[i], 6))
        for i in group:
            told[i] += f" {digest(variants[i], 6)}" if len(codes[told[i]]) > 1 else ""
    return told


def _chosen(config: Settings, variant: Variant, keys: list[str]) -> list[str]:
    """Return `key=value` for those keys that the run's user chose."""
    chosen = [
        key for key in keys if key in variant and key not in (*config["automatic"], "fingerprint")
    ]
    short = partial(re.sub, r"^(data|model|training)\.|\.kind$", "")
    return [f"{short(key)}={variant[key]}" for key in chosen[:MOST_KEYS]]
