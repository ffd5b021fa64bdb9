"""From calibration scores to regions for new rows: `Method`, and those with plain thresholds."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.class_scores import APS, ClassScore
from cardcp.conformal.number_scores import Quantile
from cardcp.conformal.regions import Region
from cardcp.conformal.scores import Score
from cardcp.conformal.threshold import rows_needed, threshold
from cardcp.errors import UnsuitableError, warn
from cardcp.prediction import ClassPrediction, Prediction, Task
from cardcp.randomness import derive_seed

MOST_TUNING_ROWS = 2500  # a score has few settings, and more rows would not change them

Labelled = tuple[Any, Tensor]
"""A prediction for some rows, and their true y."""


@dataclass
class Method(ABC):
    """Turns the scores of calibration rows into a region for each new row.

    A subclass is a `@dataclass(kw_only=True)`, whose own fields are the keys under `method`. It
    writes two functions, and keeps what it learns in `state` or in its fields, which are saved:

        def calibrate(self, prediction, y):
            prediction, y = self.tune_score(prediction, y)
            self.state = {"q": self.threshold(self.score(prediction, y))}

        def predict(self, prediction):
            return self.score.region(prediction, self.state["q"].expand(len(prediction)))

    Attributes:
        score: V(x, y), which also holds alpha. If left out, it is supplied at calibration.
        seed: For whatever is drawn at random. Likewise.
        state: The tensors that calibration learned.
        n_level: The size of the calibration split, on which nothing was tuned.
        fell_back: Why plain split CP was used instead, if it was.
        grouped: Whether the calibration rows come in groups, and new rows from other groups.
    """

    score: Score = None  # type: ignore[assignment]
    seed: int = 0
    state: dict[str, Tensor] = field(default_factory=dict, init=False)
    n_level: int = field(default=0, init=False)
    fell_back: str | None = field(default=None, init=False)
    grouped: bool = field(default=False, init=False)

    @property
    def guaranteed(self) -> bool:
        """Whether coverage is proven for any number of calibration rows."""
        return True

    @abstractmethod
    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        """Learn from rows that the model has never seen."""

    @abstractmethod
    def predict(self, prediction: Prediction) -> Region:
        """Return a region for each row."""

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        """Refuse a kind of prediction that this method or its score cannot use."""
        name = type(self.score).__name__.lower()
        if self.score.task != task:
            raise UnsuitableError(
                f"score={name} is for {self.score.task}, and this is {task}. Use score=auto."
            )
        if self.score.needs_distribution and not has_distribution:
            raise UnsuitableError(
                f"score={name} needs a distribution, and these predictions are only points. "
                "Use score=residual, or model=card."
            )

    def fitted(self) -> dict[str, Any]:
        """Return all but the tensors of a calibrated method, as plain values."""
        summary = {"seed": self.seed, "n_level": self.n_level, "fell_back": self.fell_back}
        return {"method": own_keys(self), "score": asdict(self.score), **summary}

    def tune_score(self, prediction: Prediction, y: Tensor) -> Labelled:
        """Tune `score` on a quarter of the rows, if it needs tuning, and return the other rows."""
        wanted = min(len(y) // 4, MOST_TUNING_ROWS) if self.score.wants_tuning(prediction) else 0
        return self._split(prediction, y, wanted)[1]

    def threshold(self, scores: Tensor) -> Tensor:
        """Return the ⌈(n + 1)(1 - alpha)⌉-th smallest of n scores, or warn and return infinity."""
        alpha = self.score.alpha
        if len(scores) < rows_needed(alpha):
            warn(
                f"alpha={alpha} needs at least {rows_needed(alpha)} calibration rows, and there "
                f"are {len(scores)}, so every value of y is kept. Add rows, or raise alpha."
            )
        return threshold(scores, alpha)

    def _split(self, prediction: Prediction, y: Tensor, wanted: int) -> tuple[Labelled, Labelled]:
        """Set some rows aside at random, and tune the score on them if it needs tuning.

        Returns:
            Those rows, and the calibration split, which keeps enough for a finite threshold.
        """
        aside = max(0, min(wanted, len(y) - rows_needed(self.score.alpha)))
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "calibration"))
        order = torch.randperm(len(y), generator=generator).to(y.device)
        first, rest = (order[:aside], order[aside:]) if aside else (order[:0], slice(None))
        tuning = first[: MOST_TUNING_ROWS if self.score.wants_tuning(prediction) else 0]
        self.score = self.score.tuned(prediction[tuning], y[tuning])
        self.n_level = len(y) - aside
        return (prediction[first], y[first]), (prediction[rest], y[rest])


def own_keys(method: Method) -> dict[str, Any]:
    """Return the fields that a subclass adds, which are the keys under `method`."""
    shared = {each.name for each in fields(Method)}
    return {f.name: getattr(method, f.name) for f in fields(method) if f.name not in shared}


@dataclass
class SplitCP(Method):
    """One threshold for all rows. It covers an exchangeable row with probability ≥ 1 - alpha."""

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        prediction, y = self.tune_score(prediction, y)
        self.state = {"threshold": self.threshold(self.score(prediction, y))}

    def predict(self, prediction: Prediction) -> Region:
        value = self.state["threshold"].to(prediction.keys.device)
        return self.score.region(prediction, value.expand(len(prediction)))


@dataclass
class Classwise(Method):
    """Split CP within each class, so that the guarantee holds for every class."""

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        if task != "classification":
            raise UnsuitableError("method=classwise is for classification. Use method=cp or ncp.")
        super().check_fits(task, has_distribution)

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        assert isinstance(prediction, ClassPrediction)
        alpha, (split, y) = self.score.alpha, self.tune_score(prediction, y)
        counts = y.bincount(minlength=prediction.logits.shape[1])
        by_class = self.score(split, y)[y.argsort()].split(counts.tolist())
        self.state = {"thresholds": torch.stack([threshold(scores, alpha) for scores in by_class])}
        if short := int((counts < rows_needed(alpha)).sum()):
            warn(
                f"alpha={alpha} needs at least {rows_needed(alpha)} calibration rows a class. "
                f"{short} of {len(counts)} classes have fewer, so they are in every set."
            )

    def predict(self, prediction: Prediction) -> Region:
        values = self.state["thresholds"].to(prediction.keys.device)
        return self.score.region(prediction, values.expand(len(prediction), -1))


@dataclass
class Naive(Method):
    """The model's own probabilities or quantiles: no calibration, no guarantee and no score.

    It takes classes until their mass reaches 1 - alpha, or the model's own central interval.
    """

    @property
    def guaranteed(self) -> bool:
        return False

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        super().check_fits(task, has_distribution)
        if task == "regression" and not has_distribution:
            raise UnsuitableError(
                "method=naive needs the model's own interval, and these predictions are only "
                "points. Use method=cp, or model=card."
            )

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        """There is nothing to learn."""

    def predict(self, prediction: Prediction) -> Region:
        alpha = self.score.alpha
        if not isinstance(prediction, ClassPrediction):
            return Quantile(alpha=alpha).proposal(prediction)
        assert isinstance(self.score, ClassScore)
        score = _MassAbove(alpha=alpha, temperature=self.score.temperature or 1.0)
        reached = 1 - alpha - 1e-6  # probabilities have single precision
        return score.region(prediction, prediction.logits.new_full((len(prediction),), reached))


class _MassAbove(APS):
    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        return p.cumsum(1) - p
