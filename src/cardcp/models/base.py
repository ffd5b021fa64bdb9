"""What a run asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.prediction import Prediction
from cardcp.training.fitter import Fitter

Backbone = Callable[..., Any]
"""Builds the chosen network. For a table it takes the numbers of inputs, outputs and members."""


class Model(nn.Module, ABC):
    """A model is built as `cls(preprocessing, backbone, seed, **the keys under model)`.

    Those arguments and its `state_dict` are all that is saved, so they must be enough to predict.
    """

    gives_distribution: ClassVar[bool] = True  # for numbers; False for a point predictor
    reads_images: ClassVar[bool] = False
    sampler: ClassVar[str] = "ode"  # what `sampler=auto` means for it
    scaling: ClassVar[str] = "robust"  # what `data.scaling` is, unless it is set

    def __init__(self, preprocessing: Preprocessing, seed: int) -> None:
        super().__init__()
        self.preprocessing, self.seed = preprocessing, seed

    @classmethod
    @abstractmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Return values, by dotted key, for whichever settings were left as null or `auto`."""

    @abstractmethod
    def fit(self, data: Any, fitter: Fitter) -> None:
        """Train on the training rows alone. A table's `data.encoded` holds them, standardised."""

    def read(self, x: Any, fitter: Fitter) -> Any:
        """Return what `predict` takes of these rows, in a form that can be sliced."""
        return x

    @abstractmethod
    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        """Predict for a slice of what `read` gave, shape (n, p). The result is on the CPU."""
