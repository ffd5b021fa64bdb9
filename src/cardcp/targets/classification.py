"""One class a row, diffused as its one-hot vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cardcp.conformal.temperature import fit_temperature
from cardcp.denoisers.categorical import CategoricalDenoiser
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.units import Units
from cardcp.errors import CardcpError, check_count
from cardcp.folds import Folds
from cardcp.metrics import classification, confidence, coverage
from cardcp.prediction import ClassDraws, ClassPrediction, Prediction
from cardcp.tables.levels import Levels
from cardcp.targets.base import (
    Columns,
    Link,
    Metrics,
    Reach,
    Target,
    plain,
    set_columns,
    standardised,
)


class Classification(Target):
    """A target of `outputs` classes. A y is a class's number, and `names` are their labels."""

    task = "classification"
    continuous = False
    n_samples = 100
    main_metrics = ("accuracy", "prior_accuracy", "nll", "ece")
    validation_metrics = ("nll", "accuracy")

    def __init__(self, outputs: int, names: Sequence[Any] = ()) -> None:
        self.outputs = check_count("outputs", plain(outputs), 2)
        self.names = plain(names) or range(self.outputs)
        self.classes = [*self.names]

    @classmethod
    def of(cls, columns: Sequence[str], classes: Any = None, units: Units | None = None) -> Self:
        return cls(len(classes), classes)

    def __str__(self) -> str:
        return f"classification into {self.outputs} classes"

    @property
    def column_kind(self) -> str:
        return "category" if isinstance(self.names[0], str | bool) else "number"

    def read(self, columns: pd.DataFrame) -> Tensor:
        labels = as_trained(columns.iloc[:, 0], self.names)
        places = labels.map({label: place for place, label in enumerate(self.names)}.get)
        if places.isna().any():
            raise CardcpError(
                f"{columns.columns[0]} holds {labels[places.isna()].iloc[0]!r}, which is not one "
                f"of the model's {self.outputs} classes. Correct or remove those rows."
            )
        return torch.from_numpy(places.to_numpy(np.int64, copy=True))

    def outcomes(self, y: Tensor, most: int) -> Tensor:
        common = y.bincount(minlength=self.outputs).argsort(descending=True, stable=True)
        return standardised(y[:, None] == common[: min(self.outputs - 1, most)])

    @staticmethod
    def shaped(y: Tensor) -> Tensor:
        if y.numel() != len(y) or (y.is_floating_point() and y.frac().any()):
            raise CardcpError("y must hold one class number for each row. Give whole numbers.")
        return y.flatten().long()

    @staticmethod
    def loss(
        outputs: Tensor, y: Tensor, noise_weighting: float, reach: Reach, weights: Tensor | None
    ) -> Tensor:
        if weights is None:
            return cross_entropy(outputs.flatten(0, 1), y.flatten())
        return (weights * cross_entropy(outputs.movedim(-1, 1), y, reduction="none")).mean()

    @staticmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """The least loss over several temperatures, since the link will fit a temperature too."""
        logits = folds.average(outputs)
        return torch.stack([cross_entropy(logits / 2 ** (i / 2), y) for i in range(-2, 7)]).min()

    def link(self) -> Link:
        return TemperatureLink(self.outputs)

    @staticmethod
    def point(outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def y0(self, y: Tensor) -> Tensor:
        return one_hot(y, self.outputs)

    def mixture_denoiser(
        self, width: int, members: int, components: int, one_network: bool
    ) -> Denoiser:
        return CategoricalDenoiser(width, members, corrects=not one_network)

    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> ClassPrediction:
        def draw() -> ClassDraws:
            return ClassDraws(sampling.draws(denoiser, encoding, prior.keys), tau)

        if (logits := denoiser.logits(encoding)) is None:
            return _by_vote(prior, draw())
        logits = logits.float().cpu()
        return replace(prior, logits=logits, draw=draw, gaussian_draws=sampling.n_samples)

    def tempered(self, prediction: Any, y: Tensor) -> tuple[ClassPrediction, float]:
        if prediction.vote is None:
            return prediction, 1.0
        y0 = prediction.draw().y0
        tau = fit_temperature(lambda t: ClassDraws(y0, t).logits, y)
        return _by_vote(prediction, ClassDraws(y0, tau)), tau

    def default_score(self, has_distribution: bool) -> str:
        return "raps"

    def draws(self, prediction: ClassPrediction) -> Tensor:
        return confidence.own_draws(prediction).y0

    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        rows = classification.by_row(prediction, y)
        return rows | (confidence.by_row(prediction, y, significance) if prediction.draw else {})

    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        metrics = classification.summary(rows) | classification.of_constant(seen, rows["y"])
        return metrics | (confidence.summary(rows, self.names) if "piw" in rows else {})

    def validation(self, prediction: Any, y: Tensor) -> Metrics:
        return super().validation(replace(prediction, draw=None), y)

    def coverage_summary(self, rows: coverage.Rows, alpha: float) -> Metrics:
        return coverage.summary(rows, alpha, self.names)

    def plotted_output(self, rows: Mapping[str, Tensor], row: int) -> int:
        return int(rows["y"][row])

    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        labels = np.array(self.names)[prediction.label.numpy()]
        sets = {} if region is None else {"set": region.members}
        return {"label": labels} | set_columns(prediction.probabilities, self.names, sets)


class TemperatureLink(Link):
    """Temperature scaling."""

    temperature: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__(outputs)
        self.register_buffer("temperature", torch.tensor(1.0))

    def fit(self, outputs: Tensor, y: Tensor) -> None:
        self.temperature.fill_(fit_temperature(lambda t: outputs / t, y))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> Prediction:
        logits = f.float().cpu()
        return ClassPrediction(logits, keys, prior_logits=logits, features=features)


def as_trained(labels: pd.Series, classes: Sequence[Any]) -> pd.Series:
    """Respell text labels as the training classes. Text that means missing becomes None."""
    words: dict[Any, Any] = {str(c).lower() if isinstance(c, bool) else c: c for c in classes}
    levels = Levels([word for word in words if isinstance(word, str)])
    found = [levels.find(v) if isinstance(v, str) else v for v in labels.tolist()]
    return pd.Series([words.get(v, v) for v in found], labels.index, object)


def _by_vote(prior: ClassPrediction, draws: ClassDraws) -> ClassPrediction:
    """As in the paper: the label is the majority vote, and the probabilities are a mean."""
    return replace(prior, logits=draws.logits, vote=draws.votes.argmax(1), draw=lambda: draws)
