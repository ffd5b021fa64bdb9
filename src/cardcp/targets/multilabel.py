"""Several labels a row, diffused as their vector of 0 and 1."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from cardcp.denoisers.label_sets import SCALE, LabelSetDenoiser
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.distributions.label_sets import SetMixture
from cardcp.distributions.units import Units
from cardcp.errors import CardcpError, check_count
from cardcp.folds import Folds
from cardcp.metrics import coverage, multilabel
from cardcp.prediction import LabelPrediction
from cardcp.targets.base import Columns, Link, Metrics, Reach, Target, set_columns, standardised
from cardcp.targets.classification import TemperatureLink

FALSE, TRUE = ("0", "0.0", "false", "no"), ("1", "1.0", "true", "yes")


class Multilabel(Target):
    """`outputs` labels. A row's y has 0 or 1 for each label, and f has their logits."""

    task = "multilabel"
    continuous = False
    n_samples = 100
    main_metrics = ("accuracy", "prior_accuracy", "hamming_loss", "f1", "nll")
    validation_metrics = ("nll", "accuracy", "hamming_loss")

    def __init__(self, outputs: int, names: Sequence[str] = ()) -> None:
        self.outputs, self.names = check_count("outputs", outputs), names or range(outputs)

    @classmethod
    def of(cls, columns: Sequence[str], classes: Any = None, units: Units | None = None) -> Self:
        return cls(len(columns), columns)

    def __str__(self) -> str:
        return f"any of {self.outputs} labels a row"

    def read(self, columns: pd.DataFrame) -> Tensor:
        return torch.from_numpy(np.stack([_flags(values) for _, values in columns.items()], 1))

    def outcomes(self, y: Tensor, most: int) -> Tensor:
        return standardised(y[:, y.sum(0).argsort(descending=True, stable=True)[:most]])

    def recipe(self, settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """Labels overfit sooner than numbers do, so a table's f_φ has one hidden layer."""
        if settings["backbone"]["kind"] not in ("auto", "mlp"):
            return {}
        epochs = math.ceil(60 * (1000 / rows) ** (0.4 if rows < 1000 else 0.25))
        return {"backbone.widths": [128], "model.prior.lr": 0.006, "model.prior.epochs": epochs}

    def encode(self, y: Tensor) -> Tensor:
        return y.float()

    @staticmethod
    def shaped(y: Tensor) -> Tensor:
        if ((y != 0) & (y != 1)).any():
            raise CardcpError("y must hold 0 or 1 for each label of each row. Correct it.")
        return y.reshape(len(y), -1).float()

    @staticmethod
    def loss(
        outputs: Tensor, y: Tensor, noise_weighting: float, reach: Reach, weights: Tensor | None
    ) -> Tensor:
        each = None if weights is None else weights[..., None].expand_as(outputs)
        return binary_cross_entropy_with_logits(outputs, y.to(outputs), each) * y.shape[-1]

    @staticmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """The least loss over several temperatures, since the link will fit a temperature too."""
        logits = folds.average(outputs)
        losses = [Multilabel.loss(logits / 2 ** (i / 4), y, 0, None, None) for i in range(-2, 9)]
        return torch.stack(losses).min()

    def link(self) -> Link:
        return ChanceLink(self.outputs)

    @staticmethod
    def point(outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def mixture_denoiser(
        self, width: int, members: int, components: int, one_network: bool
    ) -> Denoiser:
        return LabelSetDenoiser(width, members)

    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> LabelPrediction:
        """Keep f_φ's label probabilities. Without a closed form, predict the commonest draw."""

        def draw() -> Tensor:
            return sampling.draws(denoiser, encoding, prior.keys) > 0.5

        if isinstance(denoiser, LabelSetDenoiser):
            own = denoiser.mixture(encoding.context.detach().cpu().double())
            return replace(prior, label=own.mode, distribution=own, draw=draw)
        draws = draw()
        counted = (row.unique(dim=0, return_counts=True) for row in draws)
        label = torch.stack([sets[counts.argmax()] for sets, counts in counted])
        return replace(prior, label=label, distribution=None, draw=lambda: draws)

    def default_score(self, has_distribution: bool) -> str:
        return "worst_label"

    def draws(self, prediction: LabelPrediction) -> Tensor:
        if prediction.draw is None:
            raise CardcpError('This model makes no draws. Use model="card".')
        return prediction.draw().long()

    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        return multilabel.by_row(prediction, y)

    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        return multilabel.summary(rows, seen)

    def covered_by_row(self, prediction: Any, region: Any, y: Tensor) -> Columns:
        return multilabel.covered_by_row(prediction, region, y)

    def coverage_summary(self, rows: coverage.Rows, alpha: float) -> Metrics:
        return multilabel.coverage_summary(rows, alpha)

    def plotted_output(self, rows: Mapping[str, Tensor], row: int) -> int:
        return int((rows["chance"][row] - 0.5).abs().argmin())

    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        if quantiles:
            raise CardcpError("This model has no quantiles to give. Leave out quantiles=.")
        masks = {"labels": prediction.label} | ({"set": region.members} if region else {})
        return set_columns(prediction.probabilities, self.names, masks)


class ChanceLink(TemperatureLink):
    """Temperature scaling, with one temperature for all labels."""

    def __init__(self, outputs: int) -> None:
        super().__init__(outputs)
        self.error_scale.fill_(SCALE)

    def fit(self, outputs: Tensor, y: Tensor) -> None:
        pairs = torch.stack([torch.zeros_like(outputs), outputs], -1).view(-1, 2)
        super().fit(pairs, y.flatten().long())

    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> LabelPrediction:
        logits = f.float().cpu()
        own = SetMixture.independent(logits.double())
        return LabelPrediction(logits, keys, logits > 0, own, features=features)


def _flags(values: pd.Series) -> np.ndarray:
    codes, found = pd.factorize(values, use_na_sentinel=False)
    words = [str(value).strip().lower() for value in found]
    if wrong := [word for word in words if word not in FALSE + TRUE]:
        raise CardcpError(
            f"The label {values.name} holds {wrong[0]}. With several labels a row, each has a "
            "column of 0 and 1, false and true, or no and yes. Correct it."
        )
    return np.array([word in TRUE for word in words], np.float64)[codes]
