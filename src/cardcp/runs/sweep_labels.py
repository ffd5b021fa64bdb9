"""The labels under which runs are averaged. Runs share them if only split and seed differ."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from cardcp.report.sweep.results import data_label
from cardcp.runs.settings import SAMPLING, SOURCE, Settings, digest, select

MOST_KEYS = 3  # in a label
SHORTENED = re.compile(r"^(data|model|training)\.|\.kind$")  # the parts of a key that it omits
# These say how a model trains, not what it is evaluated on.
RECIPE = ("data.scaling", "data.augment", "data.validation", "data.discrete", "data.bounds")

Variant = dict[str, Any]


def labels(configs: Sequence[Settings]) -> list[tuple[str, str]]:
    """Return each run's data label and model label. Models on one data label can be compared."""
    if not configs:
        return []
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
    if config.get("sources"):  # runs of a part that was edited since are kept apart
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
    variants = [variant_of(config) for config in configs]
    written = pd.DataFrame([{k: repr(v) for k, v in each.items()} for each in variants])
    written = written.fillna("None")
    differs = written.groupby([pd.Series(scopes), pd.Series(names)]).transform("nunique") > 1
    told = []
    for name, config, variant, row in zip(
        names, configs, variants, differs.to_numpy(), strict=True
    ):
        derived = (*config["automatic"], "fingerprint")
        chosen = [key for key in written.columns[row] if key in variant and key not in derived]
        keys = (f"{SHORTENED.sub('', key)}={variant[key]}" for key in chosen[:MOST_KEYS])
        told.append(" ".join([name, *keys]))
    codes = pd.Series([digest(variant, 6) for variant in variants])
    ambiguous = codes.groupby([pd.Series(scopes), pd.Series(told)]).transform("nunique") > 1
    return [f"{name} {codes[i]}" if ambiguous[i] else name for i, name in enumerate(told)]
