"""What a run asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from cardcp.data.base import DataModule
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.prediction import Prediction
from cardcp.training.fitter import Fitter

Backbone = Callable[[int, int, int], Any]
"""Builds a network such as `MLP` from its numbers of inputs, outputs and members."""


class Model(nn.Module, ABC):
    """A model is built as `cls(preprocessing, backbone, seed, **the keys under model)`.

    Those arguments and its `state_dict` are all that is saved, so they must be enough to predict.
    """

    gives_distribution: ClassVar[bool] = True  # for numbers; False for a point predictor

    def __init__(self, preprocessing: Preprocessing, seed: int) -> None:
        super().__init__()
        self.preprocessing, self.seed = preprocessing, seed

    @classmethod
    @abstractmethod
    def automatic(cls, settings: Mapping[str, Any], data: DataModule) -> dict[str, Any]:
        """Return values, by dotted key, for whichever settings were left as null or `auto`."""

    @abstractmethod
    def fit(self, data: DataModule, fitter: Fitter) -> None:
        """Train on the training rows alone."""

    @abstractmethod
    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        """Predict for raw rows, shape (n, p). The result is on the CPU."""
