"""All that differs between kinds of target, so that nothing else need ask which it has.

Shapes: n rows, d outputs (targets or classes), K members of an ensemble, B rows of a batch.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import pandas as pd
import torch
from torch import Tensor, nn

from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.units import Units
from cardcp.folds import Folds
from cardcp.metrics import coverage
from cardcp.prediction import Prediction, Task

Columns = dict[str, Tensor]
Metrics = dict[str, Any]
Reach = list[float] | None
"""For each target, the error beyond which a row counts as an outlier, in the networks' units."""


class Link(nn.Module, ABC):
    """Turns a network's outputs into f, and f into a prediction. It is fitted on held-out rows.

    Attributes:
        error_scale: The size of f's error, shape (d,), in the units of the diffusion.
    """

    error_scale: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("error_scale", torch.ones(outputs))

    def prepare(self, y: Tensor) -> None:
        """See the encoded targets of all training rows, before `fit`."""

    @abstractmethod
    def fit(self, outputs: Tensor, y: Tensor) -> None:
        """Learn from held-out outputs, shape (n, d), and their targets as the user gave them."""

    def bounded(self, outputs: Tensor) -> Tensor:
        """Clamp one member's outputs to a plausible range."""
        return outputs

    def forward(self, outputs: Tensor) -> Tensor:
        """Return f, in the same shape."""
        return self.bounded(outputs)

    @abstractmethod
    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> Prediction:
        """Return what f_φ alone predicts, on the CPU."""


class Target(ABC):
    """A kind of target.

    Attributes:
        continuous: Whether errors have a size, so that they can be weighted and kriged.
        names: The outputs' names. For classification they are also the `classes`.
        n_samples: The default number of draws for each row.
        main_metrics: The metrics that every `metrics.json` has, if only as null.
        validation_metrics: Measured on held-out training rows. A tuner gets the first that exists.
    """

    task: ClassVar[Task]
    continuous: ClassVar[bool]
    n_samples: ClassVar[int]
    main_metrics: ClassVar[tuple[str, ...]]
    validation_metrics: ClassVar[tuple[str, ...]]
    outputs: int
    names: Sequence[Any]
    classes: list[Any] | None = None

    @classmethod
    @abstractmethod
    def of(cls, columns: Sequence[str], classes: Any = None, units: Units | None = None) -> Self:
        """Build the target from a table's stored column names, classes and units."""

    def __str__(self) -> str:
        return self.task

    def recipe(self, settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """Return any defaults, by dotted key, that this kind of target overrides."""
        return {}

    # Tables

    @property
    def column_kind(self) -> str:
        """The kind of column that the targets of new rows are parsed as."""
        return "category"

    def read(self, columns: pd.DataFrame) -> Tensor:
        """Return y from a table's target columns, which have no missing values."""
        return torch.from_numpy(columns.to_numpy(float, copy=True))

    def outcomes(self, y: Tensor, most: int) -> Tensor:
        """Return at most `most` standardised columns, by which categories are target-encoded."""
        return y[:, :most]

    # f_φ

    @property
    def reach(self) -> Reach:
        return None

    def encode(self, y: Tensor) -> Tensor:
        """Return targets as the networks learn them."""
        return y

    def decode(self, y: Tensor) -> Tensor:
        """Undo `encode`."""
        return y

    def decode_paths(self, y: Tensor, prior: Any) -> Tensor:
        """Decode the reverse process, shape (n, N, steps + 1, d), given f_φ's prediction."""
        return self.decode(y)

    @staticmethod
    @abstractmethod
    def shaped(y: Tensor) -> Tensor:
        """Return the targets of a user's batch in the usual shape and dtype."""

    @staticmethod
    @abstractmethod
    def loss(
        outputs: Tensor, y: Tensor, noise_weighting: float, reach: Reach, weights: Tensor | None
    ) -> Tensor:
        """Return f_φ's training loss, from outputs and encoded targets with the axes (K, B).

        Any `weights` multiply each row's loss, and broadcast to (K, B).
        """

    @staticmethod
    def point(outputs: Tensor) -> Tensor:
        """Return a network's outputs as means or as probabilities."""
        return outputs

    @staticmethod
    @abstractmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """Return the held-out loss in nats a row, from all members' outputs, (K, n, any)."""

    @staticmethod
    def out_of_fold(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """Return the training rows' outputs, shape (n, d), with errors as large as on new rows."""
        return folds.average(outputs)

    @abstractmethod
    def link(self) -> Link:
        """Return a link that has yet to be fitted."""

    # The diffusion

    def diffusing(self, error_scale: Tensor) -> Self:
        """Return this target in the diffusion's units, given the size of f_φ's error."""
        return self

    def spread(self, y: Tensor, error_scale: Tensor, seed: int = 0) -> Tensor:
        """Convert encoded training targets to the diffusion's units. See `Units.spread`."""
        return y

    def centre(self, f: Tensor) -> Tensor:
        """Return the point that the forward process drifts to."""
        return self.point(f)

    def y0(self, y: Tensor) -> Tensor:
        """Return the start of the forward process, shape (n, d), given encoded targets."""
        return y

    @abstractmethod
    def mixture_denoiser(
        self, width: int, members: int, components: int, one_network: bool
    ) -> Denoiser:
        """Return what `denoiser=mixture` means for this kind of target."""

    @abstractmethod
    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> Prediction:
        """Return CARD's prediction, given f_φ's. τ turns draws of a class into probabilities."""

    def tempered(self, prediction: Any, y: Tensor) -> tuple[Prediction, float]:
        """Fit τ to a prediction of held-out rows. Return the prediction with that τ, and τ."""
        return prediction, 1.0

    # Results

    @abstractmethod
    def default_score(self, has_distribution: bool) -> str:
        """Return what `score=auto` means."""

    @abstractmethod
    def draws(self, prediction: Any) -> Tensor:
        """Return the prediction's draws, shape (n, N, d). Raise if the model makes none."""

    @abstractmethod
    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        """Return what `summary` and the plots need of each row."""

    @abstractmethod
    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        """Return the metrics of `by_row`'s columns, and of a constant fitted to targets `seen`."""

    def validation(self, prediction: Any, y: Tensor) -> Metrics:
        """Return the metrics of held-out training rows."""
        found = self.summary(self.by_row(prediction, y), y)
        return {f"validation_{name}": found[name] for name in self.validation_metrics}

    def covered_by_row(self, prediction: Any, region: Any, y: Tensor) -> Columns:
        """Return what `coverage_summary` and the plots need of each row's calibrated region."""
        return coverage.by_row(prediction, region, y)

    def coverage_summary(self, rows: coverage.Rows, alpha: float) -> Metrics:
        """Return the metrics of a calibration."""
        return coverage.summary(rows, alpha, None)

    def restricted(self, region: Any, inferred: bool) -> Any:
        """Cut a region down to the values that y can take. See `conformal.support`."""
        return region

    def plotted(self, prediction: Any, x: Any) -> Columns:
        """Return what only the report's plots need, of the first batch of test rows."""
        return {}

    def plotted_output(self, rows: Mapping[str, Tensor], row: int) -> int:
        """Return the output whose reverse process the report shows, for a row of `by_row`'s."""
        return 0

    @abstractmethod
    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        """Return the columns that `predict` writes. The region is None without a calibration."""


def standardised(flags: Tensor) -> Tensor:
    flags = flags.double()
    return (flags - flags.mean(0)) / flags.std(0).clamp(min=1e-6)


def number_columns(found: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Any]:
    """Return a column for each tensor and target. The targets vary fastest along the last axis."""
    endings = [f"_{name}" for name in names] if len(names) > 1 else [""]
    return {
        key + ending: values.reshape(-1, len(endings))[:, j].numpy().copy()
        for j, ending in enumerate(endings)
        for key, values in found.items()
    }


def set_columns(p: Tensor, names: Sequence[Any], masks: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return each mask's sets as JSON lists, likeliest first, and then the probabilities `p`."""
    order = p.argsort(dim=1, descending=True, stable=True)
    columns: dict[str, Any] = {
        name: [
            json.dumps([names[i] for i in places[inside].tolist()], ensure_ascii=False)
            for places, inside in zip(order, mask.gather(1, order), strict=True)
        ]
        for name, mask in masks.items()
    }
    return columns | {f"p_{name}": each for name, each in zip(names, p.T.numpy(), strict=True)}


def plain(value: Any) -> Any:
    """Turn a NumPy or torch value, such as `y.max() + 1`, into Python's, which can be saved."""
    return value.tolist() if hasattr(value, "tolist") else value
