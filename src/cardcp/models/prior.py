"""f_φ, the predictor that the diffusion is centred on."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from cardcp.batch import Batch, moved, x_keys
from cardcp.diffusion.denoiser import HeldOut
from cardcp.errors import CardcpError, UnsuitableError
from cardcp.folds import Folds
from cardcp.models.base import MakeTrainer
from cardcp.networks.members import Members
from cardcp.networks.own import OwnBackbone, in_dtype, with_features
from cardcp.networks.series import OwnForecasters
from cardcp.prediction import Prediction
from cardcp.randomness import key_columns
from cardcp.targets import Target
from cardcp.training.recipe import PriorRecipe

if TYPE_CHECKING:
    from cardcp.data.base import Data, Part

MOST_HELD_OUT = 10_000  # rows that fit a temperature or a blend


class Conditions(NamedTuple):
    """f_φ's results for n rows: f, shape (n, d), the x that a denoiser reads, and NCP's Φ(x)."""

    f: Tensor
    x: Tensor
    features: Tensor


class OutOfFold(NamedTuple):
    """The training set of the diffusion stage.

    Attributes:
        rows: Their x is f followed by the denoiser's x, and may be on disk. Their y is encoded.
        folds: The rows that each of f_φ's members held out.
        extra: Further columns of x, only for the first `MOST_HELD_OUT` held-out rows.
    """

    rows: Batch
    folds: Folds
    extra: Tensor | None = None

    def held_out(self, folds: Folds, outputs: int) -> HeldOut:
        """Return some rows that both f_φ and the denoiser, whose `folds` these are, held out."""
        rows = self.folds.unseen(MOST_HELD_OUT)
        f, x = self.rows.x[rows].tensor_split([outputs], 1)
        x = x if self.extra is None else torch.cat([x, self.extra], 1)
        return HeldOut(x, f, self.rows.y[rows], folds[rows]).take(folds[rows].unseen(len(rows)))


class Prior(nn.Module):
    """A trained `network`, from any x to the target's means or logits.

    A subclass that learns writes `fit`, `out_of_fold` and `forward`. All its state is in its
    `state_dict`, so another run can take it over, trained.

    Attributes:
        inputs: The width of what a denoiser reads. That is x itself, if it is a tensor of so many
            numbers a row, and otherwise the input of the network's last linear layer.
        link: Turns the network's outputs into f, and f into a prediction.
        seed: The seed of its training, which chose the rows that it held out.
        trained: Whether `fit` has nothing left to do.
    """

    recipe = PriorRecipe()

    def __init__(self, target: Target, network: Any, inputs: int, seed: int = 0) -> None:
        super().__init__()
        self.target, self.network, self.inputs, self.link = target, network, inputs, target.link()
        self.seed = nn.Buffer(torch.tensor(seed))
        self.trained = nn.Buffer(torch.tensor(False))

    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        """Train on the training rows alone, and fit the link to those that were held out."""
        rows = data.feature_cache.rows(data.ordered_dataloader())
        self.fit_link(rows.x[:], rows.y)

    def check_weights(self) -> None:
        """Raise unless `fit` can learn from weighted rows. A prior that can overrides this."""
        raise UnsuitableError(
            f"{type(self).__name__} cannot learn from weighted rows. Leave out the weights."
        )

    def fit_once(self, data: "Data", make_trainer: MakeTrainer) -> None:
        if not self.trained:
            self.fit(data, make_trainer)
            self.trained.fill_(data.learns)

    @torch.no_grad()
    def fit_link(self, x: Any, y: Tensor) -> None:
        """Measure the network's error, or fit its temperature."""
        outputs = self.network.eval()(Prior.encode(self, x))
        self.link.cpu().fit(outputs.reshape(len(y), -1).cpu(), y.cpu())
        self.link.to(self.seed.device)

    @torch.no_grad()
    def out_of_fold(self, data: "Data") -> OutOfFold:
        """Return the training rows with f. A subclass predicts each row without training on it."""
        loader = data.ordered_dataloader()
        rows = data.feature_cache.rows(loader, lambda x: torch.cat(self(x)[:2], 1))
        return OutOfFold(rows._replace(y=self.target.encode(rows.y)), self.folds(data).of(rows))

    def forward(self, x: Any) -> Conditions:
        """Return f and the denoiser's x, given an x from `encode`."""
        if isinstance(x, Tensor) and x.shape[1:].numel() == self.inputs:
            outputs, read = self.network(x), x.flatten(1)
        else:
            outputs, read = with_features(self.network, x)
        if read.shape[1] != self.inputs:
            raise CardcpError(
                f"This Prior has inputs={self.inputs}. Set it to the numbers in a row of x, or to "
                f"{read.shape[1]}, the width that the network's last linear layer reads."
            )
        f = self.link(outputs.reshape(read.shape[0], -1))
        return Conditions(f, read.to(f), torch.cat([read.to(f), f], 1))

    def batches(self, data: "Data", part: "Part", batch_size: int) -> Iterable[Batch]:
        """See `Model.batches`."""
        return data.predict_dataloader(part, batch_size)

    def encode(self, x: Any) -> Any:
        """Return the x that `predict` was given, as `forward` takes it."""
        own = self.link.error_scale
        return in_dtype(moved(x, own.device), own.dtype)

    def identity(self, x: Any, encoded: Any, rows: int) -> Tensor:
        """Return the columns from which the rows' random numbers are derived."""
        return x.flatten(1).cpu() if isinstance(x, Tensor) else key_columns(x_keys(x, rows))

    @torch.no_grad()
    def predict(self, x: Any, keys: Callable[[Tensor], Tensor]) -> tuple[Prediction, Conditions]:
        """Return f_φ's prediction for one batch's x, and what a denoiser needs."""
        given = self(encoded := self.encode(x))
        own, features = self.identity(x, encoded, given.f.shape[0]), given.features.float().cpu()
        return self.link.prediction(given.f, keys(own), features.clone()), given

    def folds(self, data: "Data") -> Folds:
        """Return the training ids that each member holds out. Groups stay whole."""
        members, seed = self.recipe.members, int(self.seed)
        if members == 1:
            return Folds.single(data.groups, self.recipe.validation, seed)
        return Folds.cross(data.groups, members, 2 if members >= 6 else 1, seed)

    def denoiser_folds(self, given: OutOfFold, members: int, seed: int) -> Folds:
        """Return the rows of `out_of_fold` that a denoiser's members should hold out."""
        both_single = members == self.recipe.members == 1
        folds = given.folds if both_single else member_folds(given.rows.group, members, 0.1, seed)
        return replace(folds, weights=given.rows.weight)

    def _train(
        self,
        network: nn.Module,
        loaders: Any,
        folds: Folds,
        data: "Data",
        make_trainer: MakeTrainer,
        recipe: PriorRecipe | None = None,
        stage: str = "prior",
    ) -> int:
        """Train a network, by default with `self.recipe`. Return the epoch that validated best."""
        from cardcp.training.prior import PriorModule
        from cardcp.training.trainer import fit_stage

        recipe, target = recipe or self.recipe, self.target
        settings = recipe.noise_weighting, int(self.seed), target.reach, recipe.loss
        module = PriorModule(network, target.task, *settings, **recipe.optimization)
        own = "own" if isinstance(network, OwnBackbone | Members | OwnForecasters) else "ours"
        module.stage, kind = stage, "images" if hasattr(network, "view") else own
        fit_stage(module, loaders, folds, recipe.epochs, data, make_trainer, kind)
        return int(module.best_epoch)


def member_folds(groups: Tensor, members: int, share: float, seed: int) -> Folds:
    """Hold each group out from one of several members, or a `share` of them from a lone member."""
    if members > 1:
        return Folds.cross(groups, members, 1, seed)
    return Folds.single(groups, share, seed)
