"""Published metrics, most of them from Han, Zheng and Zhou (2022), and when a run is comparable.

Left out are those whose protocol a run's files cannot confirm: Year, whose split may not be the
paper's, CIFAR and ImageNet, and the NCP paper's, which need its authors' classifiers and splits.
Only the tables of confidence cite the paper whatever the protocol, and say so.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

# Each set's target, rows and splits.
UCI = {
    "boston": ("medv", 506, 20),
    "concrete": ("strength", 1030, 20),
    "energy": ("heating_load", 768, 20),
    "kin8nm": ("distance", 8192, 20),
    "naval": ("compressor_decay", 11934, 20),
    "power": ("output", 9568, 20),
    "protein": ("rmsd", 45730, 5),
    "wine": ("quality", 1599, 20),
    "yacht": ("resistance", 308, 20),
}

# Braun, Berta, Jordan and Bach (2025): each set's targets, and the least mean volume^(1/d) at 90%
# among their methods.
JOINT = {
    "bias": (2, 1.07),
    "casp": (2, 1.30),
    "house": (2, 1.00),
    "taxi": (2, 2.64),
    "rf1": (8, 0.28),
    "scm20d": (16, 1.29),
}


def published(config: Mapping[str, Any], n_test: int) -> dict[str, float]:
    """Return `published_<metric>`, its `_sd` and `published_runs`, if the run has that protocol."""
    data, model = config["data"]["kind"], config["model"]["kind"].removesuffix("_paper")
    if config["data"]["calibration"] != 0:  # CARD's paper trains on all rows but the test rows
        is_joint = _is_joint_protocol(config["data"])
        return {"published_side": JOINT[data][1], "published_runs": 10} if is_joint else {}
    if not (_is_uci_protocol(config) or _is_fashion_protocol(config, n_test)):
        return {}
    found: dict[str, float] = {"published_runs": UCI[data][2] if data in UCI else 1}
    table = _table()
    for *_, key, mean, sd in table[(table.data == data) & (table.model == model)].to_numpy():
        found |= {f"published_{key}": mean, f"published_{key}_sd": sd}
    return found


def published_confidence(data: str) -> dict[str, dict[str, float]]:
    """Return the paper's confidence metrics on a data set, by the label of their row."""
    table, found = _table(), {}
    for _, some in table[table.data == data].groupby("model"):
        if "piw_correct" in (own := dict(zip(some.figure, some["mean"], strict=True))):
            prior = f", f_φ {own['prior_accuracy']:.2%}" if "prior_accuracy" in own else ""
            found[f"paper{prior}"] = own
    return found


def _is_joint_protocol(data: Mapping[str, Any]) -> bool:
    if data["kind"] not in JOINT or data.get("time") or not data.get("normal_scores"):
        return False
    targets = [f"y{j}" for j in range(JOINT[data["kind"]][0])]
    return data["target"] == targets and data["test"] == 0.1


def _is_uci_protocol(config: Mapping[str, Any]) -> bool:
    data = config["data"]
    if data["kind"] not in UCI:
        return False
    target, rows, splits = UCI[data["kind"]]
    wanted = {"target": target, "rows": rows, "splits": splits, "test": 0.1, "task": "regression"}
    return config["n_samples"] == 1000 and all(data.get(key) == wanted[key] for key in wanted)


def _is_fashion_protocol(config: Mapping[str, Any], n_test: int) -> bool:
    from_scratch = config["backbone"].get("weights") in (None, "none")
    official = config["data"]["kind"] == "fashion_mnist" and n_test == 10_000
    return official and from_scratch and config["n_samples"] == 100


@cache
def _table() -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("published.csv"))
