"""`model=card_paper`: the recipe of Han, Zheng and Zhou (2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from cardcp.data.cache import Mapped
from cardcp.data.loaders import Kept, row_dataloaders
from cardcp.data.preprocessing import Preprocessing
from cardcp.folds import Folds
from cardcp.models import budget
from cardcp.models.budget import under
from cardcp.models.card import Card
from cardcp.models.prior import OutOfFold
from cardcp.models.table_prior import TablePrior

if TYPE_CHECKING:
    from cardcp.data.base import Data
    from cardcp.data.images.base import Collection

# Where the paper departs from its usual dropout of 0.1, batch of 32, and 5,000 epochs.
DROPOUT = {"boston": 0.2, "wine": 0.2, "yacht": 0.2, "year": 0.2, "energy": 0.05, "naval": 0.0}
BATCH_SIZE = {"kin8nm": 64, "naval": 64, "power": 64, "protein": 256, "year": 256}
EPOCHS = {"yacht": 10_000, "year": 500}
FEW_TIMESTEPS = ("toy_inverse_sinusoidal", "toy_loglog_cubic")


@torch.no_grad()
def dropped_out(network: nn.Module, outputs: int, rows: Tensor) -> Tensor:
    """Work out f again with f_φ's dropout on, as the authors' code does for regression.

    The paper does not mention this, but it matters: without that noise in f, the denoiser overfits
    the training rows, and its 95% intervals hold about 73% of Concrete's test rows.
    """
    x = rows[..., outputs:]
    f = network.train()(x).mean(0).expand(*x.shape[:-1], -1)
    network.eval()
    return torch.cat([f[..., :outputs], x], -1)


class CardPaper(Card):
    """The paper's defaults, and its way of training: on in-sample residuals, to the last epoch."""

    tasks = ("regression", "classification", "multilabel")
    sampler = "ancestral"
    scaling = "plain"
    default_denoiser = "paper"
    widens = False

    @classmethod
    def build(
        cls,
        preprocessing: Preprocessing,
        backbone: Any,
        seed: int,
        parts: Any,
        *,
        diffusion: Any = None,
        **keys: Any,
    ) -> Self:
        diffusion = dict(diffusion)
        parts = partial(parts, **{key: diffusion.pop(key, None) for key in ("beta_end", "depth")})
        return super().build(preprocessing, backbone, seed, parts, diffusion=diffusion, **keys)

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        own = _for_images if data.preprocessing.image else _for_tables
        return budget.prior(settings, data) | own(settings, data.preprocessing)

    @classmethod
    def image_backbone(cls, found: "Collection") -> dict[str, str]:
        if super().image_backbone(found)["kind"] == "timm":
            return {"kind": "timm", "name": "resnet50.tv2_in1k"}
        return {"kind": "lenet5" if found.shape[0] == 1 else "resnet18"}

    def _dataloaders(self, out_of_fold: OutOfFold, data: "Data", seed: int) -> tuple[Any, Folds]:
        prior, rows, continuous = self.prior, out_of_fold.rows, self.target.continuous
        drops = any(isinstance(module, nn.Dropout) for module in prior.modules())
        if isinstance(prior, TablePrior) and prior.refits and continuous and drops:
            noisy = partial(dropped_out, prior.network, self.target.outputs)
            rows = rows._replace(x=Mapped(noisy, rows.x))
        # Classes keep some of f_φ's held-out rows out of this stage too, to fit τ on.
        held_out = out_of_fold.folds.held_out[:1].expand(self.denoiser.members, -1)
        folds, size = Folds(held_out & (not continuous), rows.weight), self.recipe.batch_size
        train, _ = row_dataloaders(rows, folds, size, seed, data.job_ranks, data.batch_loading)
        return (train, Kept([])), folds


def for_data(name: str) -> dict[str, Any]:
    """Return the keys under `data` that the authors' code implies for a data set.

    It standardises only one of the toys, and does not augment FashionMNIST.
    """
    unscaled = name.startswith("toy_") and name != "toy_loglog_cubic"
    return {"scaling": "none"} if unscaled else {"augment": []} if name == "fashion_mnist" else {}


def unscaled(known: Preprocessing) -> Preprocessing:
    """`data.scaling=none`: the networks see a table's numbers as they are."""

    def plain(columns: Sequence[Any]) -> list[Any]:
        identity = {"centre": 0.0, "mean": 0.0, "scale": 1.0}
        return [replace(each, **identity) if each.kind == "number" else each for each in columns]

    return replace(known, features=plain(known.features), targets=plain(known.targets))


def _for_tables(settings: Mapping[str, Any], preprocessing: Preprocessing) -> dict[str, Any]:
    name, classes = settings["data"]["kind"], bool(preprocessing.classes)
    batch_size = 256 if classes else BATCH_SIZE.get(name, 32)
    prior: dict[str, Any] = {"epochs": 1000, "patience": 50, "lr": 0.001, "batch_size": batch_size}
    prior |= {"validation": 0.1 if classes else 0.4, "refit": not classes}
    diffusion: dict[str, Any] = {
        "batch_size": batch_size,
        "epochs": 1000 if classes else EPOCHS.get(name, 5000),
        "lr_schedule": "cosine" if classes else "constant",
        "amsgrad": not classes,
        "width": 128,
        "timesteps": 1000,
    }
    prior |= {"lr_schedule": "constant", "weight_decay": 0.0, "amsgrad": True}
    backbone = {"kind": "mlp_paper", "dropout": DROPOUT.get(name, 0.1)}
    if name.startswith("toy_"):
        prior |= {"epochs": 100, "patience": None, "batch_size": 256, "validation": 0.1}
        diffusion |= {"batch_size": 256, "amsgrad": False}
        diffusion |= {"timesteps": 50, "beta_end": 0.4} if name in FEW_TIMESTEPS else {}
        backbone |= {"dropout": 0.0}
    stages = under("model.prior", prior) | under("model.diffusion", diffusion)
    return under("backbone", backbone) | stages


def _for_images(settings: Mapping[str, Any], preprocessing: Preprocessing) -> dict[str, Any]:
    """The paper trains only LeNet-5 itself. Other backbones get the default recipe."""
    name = settings["data"]["kind"]
    grey = preprocessing.image is not None and preprocessing.image[0] == 1
    prior = {"refit": False, "lr_schedule": "cosine", "weight_decay": 0.05, "amsgrad": False}
    if settings["backbone"]["kind"] == "lenet5":
        prior |= {"epochs": 100, "lr": 1e-4, "batch_size": 256, "lr_schedule": "constant"}
        prior |= {"weight_decay": 1e-4, "amsgrad": True}
    diffusion = {"batch_size": 256, "lr_schedule": "cosine", "amsgrad": False}
    diffusion |= {"epochs": 5000, "width": 2048} if grey else {"epochs": 1000, "width": 4096}
    diffusion |= {"timesteps": 1000} | ({"width": 6144} if name == "cifar100" else {})
    if name.startswith("imagenet"):
        diffusion |= {"epochs": 200, "width": 2048, "depth": 2, "timesteps": 10}
    return under("model.prior", prior) | under("model.diffusion", diffusion)
