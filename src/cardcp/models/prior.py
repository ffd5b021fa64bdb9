"""f_φ, the predictor that the diffusion is centred on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cardcp.diffusion.denoiser import HeldOut
from cardcp.errors import UnsuitableError
from cardcp.folds import Folds
from cardcp.prediction import Prediction
from cardcp.targets import Target
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import PriorRecipe

MOST_HELD_OUT = 10_000  # rows that fit a temperature or a blend


class Conditions(NamedTuple):
    """What f_φ gives for n rows: f, shape (n, d), a denoiser's x, and Φ(x) for NCP."""

    f: Tensor
    x: Tensor
    features: Tensor


class OutOfFold(NamedTuple):
    """The training set of the diffusion stage.

    Attributes:
        rows: Indexed by row numbers, it gives f beside the denoiser's x.
        y: Encoded.
        folds: Which rows f_φ held out.
        extra: Further columns of x, for the first `MOST_HELD_OUT` of those alone.
    """

    rows: Any
    y: Tensor
    folds: Folds
    extra: Tensor | None = None

    def held_out(self, folds: Folds, outputs: int) -> HeldOut:
        """Return some of the rows that are held out by these `folds` too."""
        rows = self.folds.unseen(MOST_HELD_OUT)
        joined = (
            self.rows[rows] if self.extra is None else torch.cat([self.rows[rows], self.extra], 1)
        )
        f, x = joined.tensor_split([outputs], 1)
        return HeldOut(x, f, self.y[rows], folds[rows]).take(folds[rows].unseen(len(rows)))


class Prior(nn.Module):
    """A trained `network`, from x of `inputs` numbers to the target's means or logits.

    A subclass that learns writes `fit`, `out_of_fold` and `forward`. All its state is in its
    `state_dict`, so another run can take it over, trained.

    Attributes:
        inputs: The width of the x that it gives a denoiser.
        link: Turns the network's outputs into f, and f into a prediction.
        seed: The one that it was trained with, which chose the rows that it held out.
        trained: Whether `fit` has nothing left to do.
    """

    recipe = PriorRecipe()
    seed: Tensor
    trained: Tensor

    def __init__(self, target: Target, network: Any, inputs: int, seed: int = 0) -> None:
        super().__init__()
        self.target, self.network, self.inputs, self.link = target, network, inputs, target.link()
        self.register_buffer("seed", torch.tensor(seed))
        self.register_buffer("trained", torch.tensor(False))

    def fit(self, data: Any, fitter: Fitter) -> None:
        """Train on the training rows alone, and fit the link to those that were held out."""
        self.fit_link(data.encoded.x, data.train_rows.y)

    def check_weights(self) -> None:
        """Refuse, unless `fit` heeds `data.weights`."""
        raise UnsuitableError(
            f"{type(self).__name__} cannot learn from weighted rows. Leave out the weights."
        )

    def fit_once(self, data: Any, fitter: Fitter) -> None:
        if not self.trained:
            self.fit(data, fitter)
            self.trained.fill_(data.learns)

    @torch.no_grad()
    def fit_link(self, x: Tensor, y: Tensor) -> None:
        """Measure the network's error, or fit its temperature."""
        self.link.fit(self.network.eval()(x).reshape(len(x), -1), y)

    @torch.no_grad()
    def out_of_fold(self, data: Any, fitter: Fitter) -> OutOfFold:
        """Return f on the training rows, as far as can be with errors as large as on new rows."""
        given = self(data.encoded.x)
        return OutOfFold(torch.cat([given.f, given.x], 1), data.encoded.y, self.folds(data))

    def forward(self, x: Tensor) -> Conditions:
        """Take rows as `encode` gives them."""
        f, flat = self.link(self.network(x).reshape(len(x), -1)), x.flatten(1)
        return Conditions(f, flat, torch.cat([flat, f], 1))

    def read(self, x: Any, fitter: Fitter) -> Any:
        """See `Model.read`."""
        return x

    def encode(self, rows: Tensor) -> Tensor:
        """Take a slice of what `read` gave."""
        return rows.to(self.link.error_scale)

    def identity(self, rows: Tensor) -> Tensor:
        """Return the columns from which those rows' random numbers are derived."""
        return rows.flatten(1).cpu()

    @torch.no_grad()
    def predict(
        self, rows: Tensor, keys: Callable[[Tensor], Tensor]
    ) -> tuple[Prediction, Conditions]:
        """Return f_φ's prediction for a slice of what `read` gave, and what a denoiser needs."""
        given = self(self.encode(rows))
        features = given.features.float().cpu().clone()
        return self.link.prediction(given.f, keys(self.identity(rows)), features), given

    def folds(self, data: Any) -> Folds:
        """Return the training rows that each member holds out. Groups stay whole."""
        members, seed = self.recipe.members, int(self.seed)
        if members == 1:
            folds = Folds.single(data.groups, self.recipe.validation, seed)
        else:
            folds = Folds.cross(data.groups, members, 2 if members >= 6 else 1, seed)
        return replace(folds, weights=data.weights)

    def denoiser_folds(self, data: Any, members: int, seed: int) -> Folds:
        """Return those that a denoiser's members should hold out."""
        if members > 1:
            folds = Folds.cross(data.groups, members, 1, seed)
        elif self.recipe.members == 1:
            folds = self.folds(data)
        else:
            folds = Folds.single(data.groups, 0.1, seed)
        return replace(folds, weights=data.weights)
