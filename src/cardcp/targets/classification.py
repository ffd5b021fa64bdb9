"""One class a row, diffused as its one-hot vector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cardcp.conformal.temperature import fit_temperature
from cardcp.denoisers.categorical import CategoricalDenoiser
from cardcp.diffusion.denoiser import Denoiser, Encoding
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import CardcpError, check_count
from cardcp.folds import Folds
from cardcp.metrics import classification, coverage
from cardcp.prediction import ClassDraws, ClassPrediction
from cardcp.targets.base import Columns, Link, Metrics, Target


class Classification(Target):
    """`outputs` classes. A y is a class's number, and `names` are their labels."""

    task = "classification"
    continuous = False
    n_samples = 100
    main_metrics = ("accuracy", "prior_accuracy", "nll", "ece")
    validation_metrics = ("nll", "accuracy")

    def __init__(self, outputs: int, names: Sequence[Any] = ()) -> None:
        self.outputs, self.names = check_count("outputs", outputs, 2), names or range(outputs)

    def __str__(self) -> str:
        return f"classification into {self.outputs} classes"

    @staticmethod
    def shaped(y: Tensor) -> Tensor:
        if y.numel() != len(y) or (y.is_floating_point() and y.frac().any()):
            raise CardcpError("y must hold one class number for each row. Give whole numbers.")
        return y.flatten().long()

    @staticmethod
    def loss(outputs: Tensor, y: Tensor, noise_weighting: float = 0.0) -> Tensor:
        return cross_entropy(outputs.flatten(0, 1), y.flatten())

    @staticmethod
    def validation_loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """At the best of some temperatures, since the link will mend mere overconfidence."""
        logits = folds.average(outputs)
        return torch.stack([cross_entropy(logits / 2 ** (i / 2), y) for i in range(-2, 7)]).min()

    def link(self) -> Link:
        return TemperatureLink(self.outputs)

    def centre(self, f: Tensor) -> Tensor:
        return f.softmax(-1)

    def y0(self, y: Tensor) -> Tensor:
        return one_hot(y, self.outputs)

    def mixture_denoiser(self, width: int, members: int, components: int, images: bool) -> Denoiser:
        return CategoricalDenoiser(width, members, corrects=not images)

    def diffused(
        self, prior: Any, denoiser: Denoiser, encoding: Encoding, sampling: Sampling, tau: float
    ) -> ClassPrediction:
        def draw() -> ClassDraws:
            return ClassDraws(sampling.draws(denoiser, encoding, prior.keys), tau)

        if (logits := denoiser.logits(encoding)) is None:
            return _by_vote(prior, draw())
        return replace(prior, logits=logits.float().cpu(), draw=draw)

    def tempered(self, prediction: Any, y: Tensor) -> tuple[ClassPrediction, float]:
        if prediction.vote is None:
            return prediction, 1.0
        y0 = prediction.draw().y0
        tau = fit_temperature(lambda t: ClassDraws(y0, t).logits, y)
        return _by_vote(prediction, ClassDraws(y0, tau)), tau

    def default_score(self, has_distribution: bool) -> str:
        return "raps"

    def draws(self, prediction: ClassPrediction) -> Tensor:
        return draws_of(prediction).y0

    def by_row(self, prediction: Any, y: Tensor, significance: float = 0.05) -> Columns:
        return classification.by_row(prediction, y, significance)

    def summary(self, rows: Mapping[str, Tensor], seen: Tensor) -> Metrics:
        return classification.summary(rows) | classification.of_constant(seen, rows["y"])

    def validation(self, prediction: Any, y: Tensor) -> Metrics:
        return super().validation(replace(prediction, draw=None), y)

    def coverage_summary(self, rows: coverage.Rows, alpha: float) -> Metrics:
        return coverage.summary(rows, alpha, self.names)

    def plotted_output(self, rows: Mapping[str, Tensor], row: int) -> int:
        return int(rows["y"][row])

    def table(self, prediction: Any, region: Any, quantiles: Sequence[float]) -> dict[str, Any]:
        p, names = prediction.probabilities, self.names
        columns: dict[str, Any] = {"label": [names[i] for i in prediction.label.tolist()]}
        if region is not None:
            order = p.argsort(dim=1, descending=True, stable=True)
            columns["set"] = [
                json.dumps([names[i] for i in places[inside].tolist()], ensure_ascii=False)
                for places, inside in zip(order, region.members.gather(1, order), strict=True)
            ]
        return columns | {f"p_{name}": each for name, each in zip(names, p.T.numpy(), strict=True)}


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

    def prediction(self, f: Tensor, keys: Tensor, features: Tensor | None) -> ClassPrediction:
        logits = f.float().cpu()
        return ClassPrediction(logits, keys, prior_logits=logits, features=features)


def draws_of(prediction: ClassPrediction) -> ClassDraws:
    if prediction.draw is None:
        raise CardcpError('This model makes no draws. Use model="card".')
    return prediction.draw()


def _by_vote(prior: ClassPrediction, draws: ClassDraws) -> ClassPrediction:
    """As in the paper: the label is the majority vote, and the probabilities are a mean."""
    return replace(prior, logits=draws.logits, vote=draws.votes.argmax(1), draw=lambda: draws)
