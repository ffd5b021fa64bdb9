"""The base class of models, with the methods that turn a network's outputs into a `Prediction`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from cardcp.batch import Batch
from cardcp.conformal.extent import Extent
from cardcp.data.images.imagenet import from_imagenet
from cardcp.data.images.view import SMALL
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.draws import Draws
from cardcp.distributions.gaussians import Gaussians
from cardcp.distributions.units import Base, Decoded
from cardcp.errors import UnsuitableError
from cardcp.prediction import ClassPrediction, NumberPrediction, Prediction
from cardcp.randomness import Repeats, RowRandom, row_keys

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from cardcp.data.base import Data, Part
    from cardcp.data.images.base import Collection

MakeTrainer = Callable[..., "Trainer"]
"""Returns a new Trainer, given the stage's name and any defaults, such as `max_epochs`."""

Backbone = Callable[..., Any]
"""Builds the backbone. For a table it takes the numbers of inputs, outputs and members."""

Parts = Callable[..., Any]
"""Builds a part, given its config group, the kind that `auto` means, and values for null keys."""

MOST_VALIDATED = 1000  # held-out training rows that give the validation metrics


class Model(nn.Module, ABC):
    """The base class of models. A subclass writes `fit` and `predict`.

    A model is built as `cls(preprocessing, backbone, seed, **the keys under model)`.

    Those arguments and its `state_dict` are all that is saved, so they must be enough to predict.
    The `from_` methods take the raw rows x, and numbers in the units of `training_rows`. Their
    `features`, shape (n, any), are the Φ(x) in which NCP looks for neighbours.
    """

    tasks: ClassVar[tuple[str, ...]] = ("regression", "classification")
    gives_distribution: ClassVar[bool] = True  # for numbers; False for a point predictor
    reads_any_x: ClassVar[bool] = False  # if not, it reads tables alone
    sampler: ClassVar[str] = "ode"  # what `sampler=auto` means for it
    scaling: ClassVar[str] = "robust"  # what `data.scaling` is, unless it is set
    _repeats: Repeats | None = None
    _placed: torch.device | None = None  # the device that a `Predictor` last moved it to

    def __init__(self, preprocessing: Preprocessing, backbone: Backbone | None, seed: int) -> None:
        super().__init__()
        self.preprocessing, self.seed, self.target = preprocessing, seed, preprocessing.target
        self.validation_metrics: dict[str, Any] = {}  # `fit` may set them, from held-out rows

    @classmethod
    def build(
        cls, preprocessing: Preprocessing, backbone: Backbone, seed: int, parts: Parts, **keys: Any
    ) -> Self:
        """Make an untrained model from its settings."""
        return cls(preprocessing, backbone, seed, **keys)

    @classmethod
    def image_backbone(cls, found: "Collection") -> dict[str, str]:
        """Return what `backbone=auto` means for these images."""
        small = found.shape[1] <= SMALL and not from_imagenet(found.classes)
        return {"kind": "cnn" if small else "timm"}

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Return values, by dotted key, for whichever settings were left as null or `auto`."""
        return {}

    @abstractmethod
    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        """Train on the datamodule's training rows alone."""

    @abstractmethod
    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        """Predict for the x of one batch: for a table, its raw rows. The result is on the CPU."""

    def batches(self, data: "Data", part: "Part", batch_size: int) -> Iterable[Batch]:
        """Return the loader of a part's rows, with each x in a form that `predict` takes."""
        return data.predict_dataloader(part, batch_size)

    def training_rows(self, data: "Data") -> Batch:
        """Return all the training rows at once, with x and y standardised."""
        rows = data.feature_cache.rows(data.ordered_dataloader())
        return rows._replace(x=rows.x[:], y=self.target.encode(rows.y))

    @property
    def extent(self) -> Extent | None:
        """The ranges and the spread of a table's training inputs, if the model keeps them."""
        return None

    def check_weights(self) -> None:
        """Raise unless `fit` can learn from weighted rows. A model that can overrides this."""
        raise UnsuitableError(
            f"{type(self).__name__} cannot learn from weighted rows. Use the model card or prior, "
            "or leave out the weights."
        )

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._placed = None  # `to`, `cpu` and `float` all come here
        return super()._apply(*args, **kwargs)

    def independent(self, seed: int | None = None) -> Self:
        """Return a view of this model in which equal rows get different draws."""
        view = copy.copy(self)
        view._repeats, view.seed = Repeats(), self.seed if seed is None else seed
        return view

    def encode(self, x: Tensor) -> Tensor:
        """Return a table's rows standardised, on the model's device and in its dtype."""
        floats = filter(torch.is_floating_point, (*self.parameters(), *self.buffers()))
        return self.preprocessing.encode_x(x).to(next(floats, torch.empty(0)))

    def noise(self, x: Tensor, *shape: int) -> Tensor:
        """Return standard normal numbers, (n, *shape), from the seed and each row alone."""
        return RowRandom(self._keys(x), "draws").normal(*shape)

    def from_logits(self, x: Tensor, logits: Tensor, features: Tensor | None = None) -> Prediction:
        """Return a prediction of classes, given logits of shape (n, C)."""
        return ClassPrediction(logits.detach().cpu(), self._keys(x), features=_cpu_copy(features))

    def from_points(self, x: Tensor, means: Tensor, features: Tensor | None = None) -> Prediction:
        """Return a prediction of means, (n, d). Such a model sets `gives_distribution` to False."""
        mean = self.preprocessing.units.bounded(_cpu_double(means))
        return NumberPrediction(mean, self._keys(x), features=_cpu_copy(features))

    def from_gaussians(
        self,
        x: Tensor,
        sampling: Sampling,
        means: Tensor,
        variances: Tensor,
        features: Tensor | None = None,
    ) -> Prediction:
        """Return Gaussians with means of shape (n, d), or an even mixture of them, (n, M, d).

        The variances broadcast to the shape of the means.
        """
        shape = len(x), -1, means.shape[-1]
        means, variances = (
            _cpu_double(each.expand_as(means)).reshape(shape) for each in (means, variances)
        )
        keys = self._keys(x)
        return self._decoded(Gaussians(means, variances, keys, sampling.n_samples), keys, features)

    def from_draws(self, x: Tensor, draws: Tensor, features: Tensor | None = None) -> Prediction:
        """Return a prediction of numbers, given draws of shape (n, `sampling.n_samples`, d)."""
        return self._decoded(Draws(_cpu_double(draws)), self._keys(x), features)

    def _decoded(self, encoded: Base, keys: Tensor, features: Tensor | None) -> Prediction:
        own = Decoded(encoded, self.preprocessing.units)
        return NumberPrediction(own.robust_mean(), keys, None, own, features=_cpu_copy(features))

    def _keys(self, x: Tensor) -> Tensor:
        """Return a hash of each row, which seeds that row's random numbers."""
        keys = row_keys(x, self.seed)
        return keys if self._repeats is None else self._repeats.told_apart(keys)


def _cpu_double(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def _cpu_copy(features: Tensor | None) -> Tensor | None:
    return None if features is None else features.detach().float().cpu().clone()
