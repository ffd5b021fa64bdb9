"""The default recipes' open keys. They depend on the data's size and kind, never on its name."""

import math
from collections.abc import Mapping
from typing import Any

from cardcp.data.base import Data
from cardcp.errors import check_count
from cardcp.networks.mlp import usual_waves

PAPERS_BACKBONES = ("mlp_paper", "mlp_ncp")  # these are kept as plain as their papers had them
STEPS = {  # steps at 1,000 rows, the power of the rows by which they grow, and their cap
    "prior": (1000, 0.5, 12_000),
    "diffusion": (200, 1.0, 6000),
}
FEW_ROWS = 200  # with fewer, the steps fall too

Settings = Mapping[str, Any]


def table_prior(settings: Settings, data: Data) -> dict[str, Any]:
    rows, plain = len(data.train_rows.y), settings["backbone"]["kind"] in PAPERS_BACKBONES
    recipe = {"lr": 0.02, "ema": 0.98, "tolerance": 0.005, "validation": 0.2}
    recipe |= {"members": 1 if plain else 8, "weighting": 0.0 if plain else 1.0}
    return under("model.prior", recipe | _table_steps("prior", settings, rows)) | {
        "backbone.kind": "mlp",
        "backbone.widths": [64 if rows < 10_000 else 128] * 3,
        "backbone.dropout": 0.0,
        "backbone.waves": usual_waves(data.preprocessing.inputs),
    }


def table_diffusion(settings: Settings, data: Data) -> dict[str, Any]:
    steps = _table_steps("diffusion", settings, len(data.train_rows.y))
    return under("model.diffusion", {"lr": 0.005, "width": 64, "members": 5, **steps})


def image_prior(settings: Settings, data: Data) -> dict[str, Any]:
    rows, backbone = max(1, len(data.train_rows.y)), settings["backbone"]
    held_out = min(0.1, max(3000, 10 * data.preprocessing.outputs) / rows)
    tolerance = max(0.03, round(1 / math.sqrt(held_out * rows), 2))  # the loss's own noise
    recipe = {"ema": 0.0, "tolerance": tolerance, "members": 1, "weighting": 0.0}
    recipe |= {"validation": float(f"{held_out:.2g}"), "batch_size": _image_batch(rows)}
    if backbone["mode"] == "frozen":
        recipe |= {"lr": 0.003, "epochs": _within(300_000 / rows, 2, 50)}
    elif backbone["mode"] == "finetune":
        # ResNets bear far larger steps than networks without batch norm do.
        lr = 0.0015 if "resne" in backbone.get("name", "resnet") else 0.00015
        recipe |= {"lr": lr, "epochs": _within(36_000 / rows, 2, 10)}
        recipe |= {"batch_size": 32} if rows < 20_000 else {}
    elif backbone["kind"] in ("cnn", "lenet5"):
        recipe |= {"lr": 0.005, "epochs": _within(400_000 / rows, 4, 40)}
    else:
        recipe |= {"lr": 0.002, "epochs": 60}
    return under("model.prior", recipe)


def image_diffusion(settings: Settings, data: Data) -> dict[str, Any]:
    rows = len(data.train_rows.y)
    steps = {"batch_size": 2 * _image_batch(rows), "epochs": _within(400_000 / rows, 3, 30)}
    return under("model.diffusion", {"lr": 0.003, "width": 256, "members": 1, **steps})


def under(prefix: str, values: Settings) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _table_steps(stage: str, settings: Settings, rows: int) -> dict[str, int]:
    given = settings["model"][stage]["batch_size"]
    usual = 128 if rows < 2000 else 256 if rows < 100_000 else 512
    batch_size = usual if given is None else check_count(f"model.{stage}.batch_size", given)
    base, power, most = STEPS[stage]
    steps = min(base * max(1, rows / 1000) ** power * min(1, rows / FEW_ROWS) ** 0.5, most)
    steps_per_epoch = math.ceil(0.8 * rows / batch_size)  # a member holds out about a fifth
    return {"batch_size": batch_size, "epochs": math.ceil(steps / steps_per_epoch)}


def _image_batch(rows: int) -> int:
    return 32 if rows < 2000 else 128 if rows < 200_000 else 256


def _within(epochs: float, fewest: int, most: int) -> int:
    return min(max(math.ceil(epochs), fewest), most)
