"""How one stage is optimised."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from cardcp.errors import check_count, check_number
from cardcp.words import check_word


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """The hyperparameters of both LightningModules.

    Attributes:
        lr: The peak learning rate.
        optimizer: `adam`, or `soap`, which differs only for 3-D weights, such as our ensembles'.
        lr_schedule: `constant`, or `cosine`, which warms up and then falls to zero.
        weight_decay: Decoupled, on weight matrices only.
        beta1: The decay of Adam's first moment.
        beta2: The decay of its second moment.
        amsgrad: Whether Adam keeps the largest second moment so far.
        clip: The largest gradient norm, if any.
        ema: The decay of the moving average of the weights, which is what is kept. 0 for none.
        tolerance: A later epoch is preferred unless its validation loss is worse by this much, in
            nats a row. Late weights have settled, which a noisy loss cannot show.
        patience: Stop after this many epochs with no better validation loss, if set.
    """

    lr: float = 1e-3
    optimizer: str = "adam"
    lr_schedule: str = "constant"
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    amsgrad: bool = False
    clip: float | None = None
    ema: float = 0.0
    tolerance: float = 0.0
    patience: int | None = None

    def check(self, key: str) -> None:
        """Refuse bad values, naming them as the keys under `key`."""
        check_number(f"{key}.lr", self.lr)
        check_word(f"{key}.optimizer", self.optimizer)
        check_word(f"{key}.lr_schedule", self.lr_schedule)
        check_number(f"{key}.weight_decay", self.weight_decay, zero=True)
        check_number(f"{key}.beta1", self.beta1, zero=True, below=1)
        check_number(f"{key}.beta2", self.beta2, below=1)
        check_number(f"{key}.ema", self.ema, zero=True, below=1)
        check_number(f"{key}.tolerance", self.tolerance, zero=True)
        if self.clip is not None:
            check_number(f"{key}.clip", self.clip)
        if self.patience is not None:
            check_count(f"{key}.patience", self.patience)

    def lr_factor(self, step: int, steps: float) -> float:
        """Return the share of `lr` to use at one of `steps` steps."""
        if self.lr_schedule == "constant" or not 0 < steps < math.inf:
            return 1.0
        done = (step + 1) / (steps + 1)
        return done / 0.1 if done < 0.1 else math.cos(math.pi / 2 * (done - 0.1) / 0.9) ** 2


@dataclass(frozen=True, kw_only=True)
class Recipe(Optimization):
    """The keys that `model.prior` and `model.diffusion` share.

    Attributes:
        epochs: Passes over the training rows.
        batch_size: Rows per step, for each member of an ensemble.
    """

    epochs: int = 100
    batch_size: int = 128

    @property
    def optimization(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Optimization)}

    def check(self, key: str) -> None:
        check_count(f"{key}.epochs", self.epochs)
        check_count(f"{key}.batch_size", self.batch_size)
        super().check(key)


@dataclass(frozen=True, kw_only=True)
class PriorRecipe(Recipe):
    """The keys under `model.prior`.

    Attributes:
        members: The size of the ensemble. Its members validate on each other's rows.
        validation: The share of rows that a lone member holds out to choose its epoch.
        refit: Whether a lone member then starts again on all rows, for that many epochs.
        noise_weighting: See `Regression.loss`. It applies to numbers.
        neighbours: How many training rows correct a prediction of numbers. See `Kriging`.
        tiles: Whether boosted tilings correct it instead, which stores no row. See `Tiles`.
        trees: Whether boosted trees join an ensemble for classes. See `Trees`.
        loss: A user's loss, in place of the target's own. See `PriorModule`.
    """

    members: int = 1
    validation: float = 0.2
    refit: bool = False
    noise_weighting: float = 0.0
    neighbours: int = 0
    tiles: bool | None = None
    trees: bool | None = None
    loss: Any = None

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> Self:
        """Make it from `model.prior`, less `from` and `sha256`, which `runs/sharing.py` reads."""
        own = {key: value for key, value in keys.items() if key not in ("from", "sha256")}
        own["loss"] = own["loss"] if callable(own.get("loss")) else None
        return cls(**own)

    def __post_init__(self) -> None:
        self.check("model.prior")
        check_count("model.prior.members", self.members)
        check_number("model.prior.validation", self.validation, below=1)
        check_number("model.prior.noise_weighting", self.noise_weighting, zero=True)
        check_count("model.prior.neighbours", self.neighbours, least=0)


@dataclass(frozen=True, kw_only=True)
class DiffusionRecipe(Recipe):
    """The keys under `model.diffusion`.

    Attributes:
        timesteps: T.
        width: Of the denoiser's hidden layers.
        members: How many encoders of x are pooled. On a table each holds out its own rows.
        components: Gaussians in each member's mixture. It applies to numbers.
    """

    timesteps: int = 1000
    width: int = 128
    members: int = 1
    components: int = 1

    def __post_init__(self) -> None:
        self.check("model.diffusion")
        for key, least in {"timesteps": 2, "width": 1, "members": 1, "components": 1}.items():
            check_count(f"model.diffusion.{key}", getattr(self, key), least)
