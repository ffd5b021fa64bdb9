"""Values for the keys that the default recipes leave null, such as epochs and batch sizes.

They depend on the data's size and kind, never on its name. Recipes are dicts by dotted key.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from cardcp.data.cache import IN_MEMORY
from cardcp.data.series.training import BATCHES
from cardcp.errors import check_count, check_number
from cardcp.models.prior import MOST_HELD_OUT
from cardcp.networks.mlp import usual_waves

if TYPE_CHECKING:
    from cardcp.data.base import Data

PAPERS_BACKBONES = ("mlp_paper", "mlp_ncp")  # these are kept as plain as their papers had them
FEW_ROWS = 200  # with fewer, a stage takes fewer steps, and no trees are boosted
MANY_ROWS = 20_000  # from this size, a regression gets wider networks and more steps
HELD_OUT = 0.3  # the share of images that f_φ leaves to a diffusion of numbers

Settings = Mapping[str, Any]


class Steps(NamedTuple):
    """A stage's steps at 1,000 rows, the power of the rows by which they grow, and their cap."""

    base: int
    power: float
    most: int


SOAP = Steps(400, 0.35, 6000)
WIDE_SOAP = Steps(400, 0.5, 6000)
ADAM = Steps(1000, 0.5, 12_000)
DIFFUSION = Steps(200, 0.7, 6000)
FROM_SCRATCH = Steps(2000, 0.3, 8000)  # for a denoiser that has no closed form to start from
SERIES = Steps(500, 0.32, 5000)  # grows with the number of values in the series
PATHS = Steps(570, 0.7, 3000)  # grows with the number of horizons that do not overlap
ADVERSARIAL = Steps(4000, 0.25, 20_000)


def prior(settings: Settings, data: "Data") -> dict[str, Any]:
    recipe = RECIPES[data.preprocessing.form](settings, data)
    loss = settings["model"]["prior"].get("loss")
    if loss.get("_target_") if isinstance(loss, dict) else loss:
        # A user's loss may aim at a quantile, and the tilings would pull f back to the mean.
        recipe |= under("model.prior", {"noise_weighting": 0.0, "tiles": None})
    return recipe


def diffusion(settings: Settings, data: "Data") -> dict[str, Any]:
    known, kind = data.preprocessing, settings["denoiser"]["kind"]
    if not known.features and not known.target.continuous and kind != "paper_features":
        return _image_diffusion(data)
    return (_series_diffusion if known.form == "series" else _table_diffusion)(settings, data)


def diffusion_rows(settings: Settings, data: "Data") -> int:
    """Return how many rows train the diffusion. For numbers, only a table gives it all of them."""
    rows, known = data.training_size, data.preprocessing
    if known.features or not known.target.continuous:
        return rows
    share = settings["model"]["prior"]["validation"]
    share = HELD_OUT if share is None else check_number("model.prior.validation", share, below=1)
    return min(math.ceil(share * rows), MOST_HELD_OUT)


def plain_module(settings: Settings, data: "Data") -> dict[str, Any]:
    """Return the keys that change when a table's backbone is a user's plain `nn.Module`."""
    recipe = {"members": 5, "noise_weighting": 0.0, "optimizer": "adam", "lr": 0.005, "trees": None}
    return under("model.prior", recipe) | table_steps(settings, data, "prior", ADAM)


def _table_prior(settings: Settings, data: "Data") -> dict[str, Any]:
    plain = settings["backbone"]["kind"] in PAPERS_BACKBONES
    recipe: dict[str, Any] = {"ema": 0.98, "tolerance": 0.005, "validation": 0.2, "lr": 0.02}
    recipe |= {"members": 1 if plain else 8, "noise_weighting": 0.0 if plain else 1.0}
    if plain or not data.preprocessing.target.continuous:  # on classes SOAP did no better
        recipe |= {"optimizer": "adam", "neighbours": 0}
        recipe |= {"trees": True} if not plain and _affords_trees(data) else {}
        budget = ADAM
    else:
        recipe |= {"optimizer": "soap", "neighbours": 0}
        recipe |= {"tiles": True} if _affords_tiles(data) else {}
        recipe |= {"lr": 0.04} if data.training_size < 2000 else {}
        budget = SOAP if data.training_size < MANY_ROWS else WIDE_SOAP
    steps = table_steps(settings, data, "prior", budget)
    return under("model.prior", recipe) | steps | table_backbone(data)


def table_backbone(data: "Data") -> dict[str, Any]:
    few = 10_000 if data.preprocessing.classes else MANY_ROWS
    widths = [64 if data.training_size < few else 128] * 3
    waves = usual_waves(data.preprocessing.inputs)
    return under("backbone", {"kind": "mlp", "widths": widths, "dropout": 0.0, "waves": waves})


def leaves(data: "Data") -> int:
    """Return LightGBM's `num_leaves`. It grows with the table, as large trees overfit few rows."""
    return _within(data.training_size**0.5 / 3, 15, 127)


def _table_diffusion(settings: Settings, data: "Data") -> dict[str, Any]:
    if settings["denoiser"]["kind"] not in ("auto", "mixture"):
        steps = table_steps(settings, data, "diffusion", FROM_SCRATCH)
        return under("model.diffusion", {"lr": 0.003, "width": 128, "members": 1}) | steps
    steps = table_steps(settings, data, "diffusion", DIFFUSION)
    return under("model.diffusion", {"lr": 0.005, "width": 64, "members": 5}) | steps


def table_steps(settings: Settings, data: "Data", stage: str, budget: Steps) -> dict[str, Any]:
    """Return a stage's batch size, and the epochs that then make up its steps."""
    rows = diffusion_rows(settings, data) if stage == "diffusion" else data.training_size
    given = (stage == "prior" and data.fixed_batch_size) or settings["model"][stage]["batch_size"]
    usual = 128 if rows < 2000 else 256 if rows < 100_000 else 512
    batch_size = usual if given is None else check_count(f"model.{stage}.batch_size", given)
    steps = budget.base * max(1, rows / 1000) ** budget.power * min(1, rows / FEW_ROWS) ** 0.5
    steps_per_epoch = math.ceil(0.8 * rows / batch_size)  # a member holds out about a fifth
    epochs = math.ceil(min(steps, budget.most) / steps_per_epoch)
    return under(f"model.{stage}", {"batch_size": batch_size, "epochs": epochs})


def _one_network(data: "Data") -> dict[str, Any]:
    rows = max(1, data.training_size)
    held_out = min(0.1, max(3000, 10 * data.preprocessing.outputs) / rows)
    if data.preprocessing.target.continuous:
        held_out = min(HELD_OUT, MOST_HELD_OUT / rows)
    tolerance = max(0.03, round(1 / math.sqrt(held_out * rows), 2))  # the loss's noise
    recipe: dict[str, Any] = {"ema": 0.0, "tolerance": tolerance, "optimizer": "adam"}
    recipe |= {"members": 1, "noise_weighting": 0.0, "neighbours": 0}
    return recipe | {"validation": float(f"{held_out:.2g}")}


def _own_prior(settings: Settings, data: "Data") -> dict[str, Any]:
    """For a user's backbone that reads x as it is. Nothing is known of how soon it overfits."""
    recipe = _one_network(data) | {"lr": 0.003, "ema": 0.98, "tolerance": 0.01}
    return under("model.prior", recipe) | table_steps(settings, data, "prior", ADAM)


def _image_prior(settings: Settings, data: "Data") -> dict[str, Any]:
    rows, backbone = max(1, data.training_size), settings["backbone"]
    recipe = _one_network(data) | {"batch_size": _image_batch(rows)}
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


def _image_diffusion(data: "Data") -> dict[str, Any]:
    rows = data.training_size
    steps = {"batch_size": 2 * _image_batch(rows), "epochs": _within(400_000 / rows, 3, 30)}
    return under("model.diffusion", {"lr": 0.003, "width": 256, "members": 1, **steps})


def _series_prior(settings: Settings, data: Any) -> dict[str, Any]:
    """A long horizon has more values in each window, and so needs fewer windows and steps."""
    values, horizon = data.training_values, data.horizon
    steps = SERIES.base * (values / 1000) ** SERIES.power * min(1, 48 / horizon) ** 0.5
    size = min(64 if values < 5000 else 192, 10_000 // horizon) // len(data.preprocessing.targets)
    recipe: dict[str, Any] = {"members": 4, "validation": 0.2, "noise_weighting": 0.0}
    recipe |= {"optimizer": "soap", "lr": 0.002, "ema": 0.98, "tolerance": 0.005, "neighbours": 0}
    recipe |= {"batch_size": max(8, size), "epochs": math.ceil(min(steps, SERIES.most) / BATCHES)}
    return under("model.prior", recipe) | {"backbone.kind": "series"}


def _series_diffusion(settings: Settings, data: Any) -> dict[str, Any]:
    """Windows overlap, so count only disjoint horizons. With few, the denoiser soon overfits."""
    rows, thousands = data.training_size, data.training_values / data.horizon / 1000
    steps = _within(PATHS.base * thousands**PATHS.power, 150, PATHS.most)
    size = max(16, min(256 // len(data.preprocessing.targets), rows // 4))
    given = settings["model"]["diffusion"]["batch_size"]
    size = size if given is None else check_count("model.diffusion.batch_size", given)
    recipe = {"batch_size": size, "epochs": math.ceil(steps / math.ceil(0.85 * rows / size))}
    recipe |= {"lr": round(0.004 * min(1, max(0.1, thousands)), 4), "width": 128, "members": 1}
    return under("model.diffusion", recipe)


def under(prefix: str, values: Settings) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _affords_trees(data: "Data") -> bool:
    """Each tree costs a histogram for every input and class, over all the rows."""
    known, rows = data.preprocessing, data.training_size
    small = (histograms := known.inputs * known.outputs) <= 500 and rows * histograms <= 5_000_000
    return small and rows >= FEW_ROWS and known.task == "classification" and data.weights is None


def _affords_tiles(data: "Data") -> bool:
    """Each tiling costs a pass over all targets. With `data.time`, new rows have no neighbours."""
    small = data.training_size * data.preprocessing.outputs <= 200_000
    small &= data.rows_in_memory or data.training_size * data.preprocessing.inputs <= IN_MEMORY
    return small and getattr(data, "time", None) is None


def _image_batch(rows: int) -> int:
    return 32 if rows < 2000 else 128 if rows < 200_000 else 256


def _within(count: float, fewest: int, most: int) -> int:
    return min(max(math.ceil(count), fewest), most)


RECIPES = {
    "table": _table_prior,
    "images": _image_prior,
    "tensors": _own_prior,
    "series": _series_prior,
}
