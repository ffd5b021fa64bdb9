"""What every method does: tune its score on some rows, and calibrate on the others."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from cardcp.conformal.class_scores import ClassScore
from cardcp.conformal.density_ratio import fit_ratio
from cardcp.conformal.recalibration import MOST_REFERENCE_ROWS
from cardcp.conformal.regions import Region
from cardcp.conformal.scores import Score
from cardcp.conformal.threshold import rows_needed, threshold
from cardcp.conformal.weighted import effective_rows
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
        score: V(x, y), which also holds alpha. By default, the score passed with the method.
        seed: The seed of the method's random numbers. By default, the estimator's.
        state: The tensors that calibration learned.
        n_level: The size of the calibration split: the rows that set the threshold. Nothing is
            tuned on them.
        fell_back: Why plain split CP was used instead, if it was.
        grouped: Whether the calibration rows come in groups, and new rows from other groups.
        segments: The size of each segment in the calibration split, if there are segments.
        shift_state: The density ratio that `estimate_shift` fitted.
        novelty: The tensors of a `Predictor`'s test for rows that are unlike the calibration rows.
        pit: The calibration rows' F(y | x), by segment, with which a `Predictor` calibrates `cdf`.
    """

    score: Score = None  # type: ignore[assignment]
    seed: int = 0
    state: dict[str, Tensor] = field(default_factory=dict, init=False)
    n_level: int = field(default=0, init=False)
    fell_back: str | None = field(default=None, init=False)
    grouped: bool = field(default=False, init=False)
    segments: dict[str, int] = field(default_factory=dict, init=False)
    shift_state: dict[str, Tensor] = field(default_factory=dict, init=False)
    novelty: dict[str, Tensor] = field(default_factory=dict, init=False)
    pit: dict[str, Tensor] = field(default_factory=dict, init=False)
    _takes_context: ClassVar[bool] = False  # whether it supports segments and weights
    _recalibration_share: ClassVar[float] = 2 / 3  # of the rows, that `neighbours` learns from

    @property
    def guaranteed(self) -> bool:
        """Whether coverage is proven for any number of calibration rows."""
        return not self.shift_state

    @abstractmethod
    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        """Learn from rows that the model has never seen."""

    @abstractmethod
    def predict(self, prediction: Prediction) -> Region:
        """Return a region for each row."""

    def update(self, prediction: Prediction, y: Tensor, batch: str | None = None) -> None:
        """Learn from rows that were labelled after calibration."""
        raise UnsuitableError("Only method=online can be updated. Calibrate with it first.")

    def unseen(self, x: Any) -> Tensor | None:
        """For a forecast, return which windows calibration did not see. Otherwise return None."""
        return None

    def p_values(self, prediction: ClassPrediction) -> Tensor:
        """Return each class's p-value, shape (n, C). A set is the classes above alpha."""
        raise UnsuitableError("Only method=cp, ncp and classwise give p-values. Use one of them.")

    def estimate_shift(self, known: Tensor, new: Tensor) -> None:
        """Before `calibrate`, learn weights from the inputs of calibration rows and of new rows.

        Every prediction must then carry its `inputs`.
        """
        self.shift_state = fit_ratio(known, new, derive_seed(self.seed, "shift"))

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
        """Return the tuned settings and the sizes of a calibrated method, as values for JSON."""
        summary = {"seed": self.seed, "n_level": self.n_level, "fell_back": self.fell_back}
        extra: dict[str, Any] = {"segments": self.segments} if self.segments else {}
        if "row_weights" in self.state:
            extra["effective_rows"] = effective_rows(self.state["row_weights"])
        return {"method": own_keys(self), "score": asdict(self.score), **summary, **extra}

    def tensors(self) -> dict[str, Tensor]:
        """Return all the tensors of a calibrated method, for `restore`."""
        parts = {"recalibration/": getattr(self.score, "_learned", {}), "shift/": self.shift_state}
        parts |= {"novelty/": self.novelty, "pit/": self.pit}
        return self.state | {k + name: v for k, part in parts.items() for name, v in part.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.state = dict(tensors)

        def part(prefix: str) -> dict[str, Tensor]:
            names = [name for name in tensors if name.startswith(prefix)]
            return {name.removeprefix(prefix): self.state.pop(name) for name in names}

        self.shift_state, self.novelty = part("shift/"), part("novelty/")
        self.pit = part("pit/")
        if isinstance(self.score, ClassScore):
            self.score._holding(part("recalibration/"))

    def tune_score(self, prediction: Prediction, y: Tensor) -> Labelled:
        """Tune `score` on up to a quarter of the rows, if it needs it. Return the other rows."""
        wanted = min(len(y) // 4, MOST_TUNING_ROWS) if self.score.wants_tuning(prediction) else 0
        return self._split(prediction, y, 0 if self._recalibrates(prediction) else wanted)[1]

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
        """Set about `wanted` random rows aside, and tune the score on them if it needs tuning.

        Recalibration first takes rows of its own, and the score is then tuned on those.

        Returns:
            The rows set aside, and the calibration split, which keeps enough for a finite
                threshold.
        """
        self._check_context(prediction)
        n, needed = len(y), rows_needed(self.score.alpha)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "calibration"))
        order, spare = torch.randperm(n, generator=generator), max(0, n - needed)
        if prediction.segments is not None:  # leave enough rows in each segment too
            kept = torch.zeros(n, dtype=torch.bool)
            for rows in prediction.segments[order].members().values():
                kept[rows[-needed:]] = True
            order, spare = torch.cat([order[~kept], order[kept]]), int((~kept).sum())
        order, n_recalibrating = order.to(y.device), 0
        if self._recalibrates(prediction):  # it lowers its own rows' scores, so NCP gets others
            most = min(MOST_REFERENCE_ROWS, max(n // 2, n - max(1000, 10 * needed)), spare)
            n_recalibrating = min(int(self._recalibration_share * n), most)
        n_aside = min(n_recalibrating + wanted * (n - n_recalibrating) // max(n, 1), spare)
        aside, rest = order[n_recalibrating:n_aside], order[n_aside:] if n_aside else slice(None)
        n_tuning = MOST_TUNING_ROWS if self.score.wants_tuning(prediction) else 0
        tuning = order[:n_recalibrating] if n_recalibrating else aside[:n_tuning]
        self.score = self.score.tuned(prediction[tuning], y[tuning])
        self.n_level = n - n_aside
        return (prediction[aside], y[aside]), (prediction[rest], y[rest])

    def _recalibrates(self, prediction: Prediction) -> bool:
        asked = isinstance(self.score, ClassScore) and self.score.recalibration == "neighbours"
        return asked and self.score.wants_tuning(prediction)

    def _check_context(self, prediction: Prediction) -> None:
        given = prediction.segments is not None or prediction.weights is not None
        if (given or self.shift_state) and not self._takes_context:
            raise UnsuitableError("by, weights and shift need method=cp or ncp. Use one of them.")


def own_keys(method: Method) -> dict[str, Any]:
    """Return the fields that a subclass adds, which are the keys under `method`."""
    shared = {each.name for each in fields(Method)}
    return {f.name: getattr(method, f.name) for f in fields(method) if f.name not in shared}
