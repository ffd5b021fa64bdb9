"""Classification scores. Each is a formula of a row's sorted probabilities and one u ~ U(0, 1)."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from cardcp.conformal import recalibration
from cardcp.conformal.ranking import Ranking, rankings
from cardcp.conformal.regions import LabelSets
from cardcp.conformal.scores import Score
from cardcp.conformal.temperature import fit_temperature
from cardcp.conformal.threshold import FEWEST_ROWS_TO_TUNE, threshold
from cardcp.errors import check_choice, check_count, check_number
from cardcp.prediction import ClassPrediction, Task
from cardcp.tracing import is_traced, together

TIE_BREAK = 1e-12  # scores rise by at least this with each rank, so none are equal
TUNED_RANKS = 200  # tuning looks no further down a row than this


@dataclass(frozen=True, kw_only=True)
class ClassScore(Score):
    """Turns a formula into scores and sets. A set is always a row's first few classes.

    The temperature is tuned for likelihood, so that the probabilities are calibrated. Other
    fields are tuned for the smallest sets, over the values in `grid`, whose first is the default.
    With `recalibration="neighbours"`, the probabilities are first improved from the tuning rows.
    Where that gains nothing, the tuned score has `recalibration="temperature"`.
    """

    temperature: float | None = None
    recalibration: str | None = None
    task: ClassVar[Task] = "classification"
    grid: ClassVar[Mapping[str, Sequence[float]]] = {}
    _learned: ClassVar[dict[str, Tensor]] = {}  # recalibration's tensors, which `_holding` sets

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None:
            check_number("score.temperature", self.temperature)
        if self.recalibration is not None:
            check_choice("score.recalibration", self.recalibration, ("temperature", "neighbours"))
        if (penalty := getattr(self, "penalty", None)) is not None:
            check_number("score.penalty", penalty, zero=True)
        if (k_reg := getattr(self, "k_reg", None)) is not None:
            check_count("score.k_reg", k_reg, least=0)

    @abstractmethod
    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        """Score the k largest probabilities, shape (n, k), given u, (n, 1), and ranks 1 to k."""

    def __call__(self, prediction: ClassPrediction, y: Tensor) -> Tensor:
        scores = []
        for rows, ranking in self._rankings(prediction):
            ranks = ranking.rank_of(y[rows])
            first = self._scores(ranking.falling(int(pad(ranks, (0, 1)).max()) + 1), ranking.u)
            scores.append(first.gather(1, ranks[:, None])[:, 0])
        return torch.cat(scores)

    def region(self, prediction: ClassPrediction, threshold: Tensor) -> LabelSets:
        """The threshold may also differ by class: shape (n, C)."""
        parts = []
        for rows, ranking in self._rankings(prediction):
            own = threshold[rows, None] if threshold.ndim == 1 else threshold[rows]
            if threshold.ndim == 1 and not is_traced():  # faster: it scores only the top classes
                parts.append(ranking.top(self._counts(ranking, own)))
                continue
            ranks, scores = self._by_class(ranking)
            members = scores <= own
            if self.empty == "pad":
                members = members | (ranks == 0) & ~members.any(1, keepdim=True)
            parts.append(members)
        return LabelSets(together(parts))

    def fallback_features(self, prediction: ClassPrediction) -> Tensor:
        """The ten largest probabilities, sorted: rows are near if they are equally hard."""
        return torch.cat([ranking.falling(10) for _, ranking in self._rankings(prediction)])

    def wants_tuning(self, prediction: ClassPrediction) -> bool:
        is_open = any(getattr(self, name) is None for name in ("temperature", *self.grid))
        enough = len(prediction) >= FEWEST_ROWS_TO_TUNE
        return enough and (is_open or self.recalibration == "neighbours")

    def tuned(self, prediction: ClassPrediction, y: Tensor) -> Self:
        temperature = self.temperature
        if temperature is None:
            temperature = fit_temperature(lambda t: prediction.logits / t, y) if len(y) else 1.0
        learned: dict[str, Tensor] = {}
        logits, scale, way = prediction.logits, temperature, self.recalibration
        if way == "neighbours" and len(y) >= recalibration.FEWEST_REFERENCE_ROWS:
            learned, rows, logits = recalibration.fit(prediction, y, temperature)
            prediction, y, scale = prediction[rows], y[rows], 1.0
        way = "temperature" if way and not learned else way
        names = [name for name in self.grid if getattr(self, name) is None]
        choices: list[dict[str, Any]] = [
            dict(zip(names, values, strict=True), temperature=temperature, recalibration=way)
            for values in product(*(self.grid[name] for name in names))
        ]
        candidates = [replace(self, **choice) for choice in choices]
        if len(candidates) == 1 or not len(y):
            return candidates[0]._holding(learned)

        ranking = Ranking(logits, prediction.keys, scale)
        p, ranks = ranking.falling(TUNED_RANKS), ranking.rank_of(y)[:, None].clamp(max=TUNED_RANKS)

        def total_size(candidate: Self) -> int:
            scores = candidate._scores(p, ranking.u)
            own = pad(scores, (0, 1), value=math.inf).gather(1, ranks)[:, 0]
            return int((scores <= threshold(own, self.alpha)).sum())

        return min(candidates, key=total_size)._holding(learned)

    def _holding(self, learned: dict[str, Tensor]) -> Self:
        """Attach recalibration's tensors. They are no dataclass field, as those are config keys."""
        if learned:
            object.__setattr__(self, "_learned", learned)
        return self

    def _all_scores(self, prediction: ClassPrediction) -> Tensor:
        """Return V(x, c) for every class, shape (n, C)."""
        return torch.cat([self._by_class(ranking)[1] for _, ranking in self._rankings(prediction)])

    def _by_class(self, ranking: Ranking) -> tuple[Tensor, Tensor]:
        """Return each class's rank and its score, both of shape (n, C)."""
        ranks = ranking.all_ranks(slice(None))
        return ranks, self._scores(ranking.falling(ranking.classes), ranking.u).gather(1, ranks)

    def _rankings(self, prediction: ClassPrediction) -> Iterator[tuple[slice, Ranking]]:
        assert self.temperature is not None, "Method.calibrate must call tune_score first"
        if not self._learned:
            yield from rankings(prediction.logits, prediction.keys, self.temperature)
            return
        start = 0
        for logits in recalibration.recalibrated(self._learned, prediction, self.temperature):
            rows = slice(start, start := start + len(logits))
            yield rows, Ranking(logits, prediction.keys[rows], 1.0)

    def _scores(self, p: Tensor, u: Tensor) -> Tensor:
        rank = torch.arange(1, p.shape[1] + 1).to(p)
        scores = self.formula(p, u, rank).add_(TIE_BREAK * rank).add_(TIE_BREAK * u)
        return scores.masked_fill_(rank == 1, -math.inf) if self.empty == "never" else scores

    def _counts(self, ranking: Ranking, threshold: Tensor) -> Tensor:
        """Return each set's size, looking no further down the rows than is needed."""
        depth = 32
        while True:
            counts = (self._scores(ranking.falling(depth), ranking.u) <= threshold).sum(1)
            if (counts < depth).all():
                return counts.clamp(min=int(self.empty == "pad"))
            depth *= 6


@dataclass(frozen=True, kw_only=True)
class LAC(ClassScore):
    """1 - p_y: the smallest sets on average."""

    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        return 1 - p


@dataclass(frozen=True, kw_only=True)
class APS(ClassScore):
    """The mass of the classes ranked above y, plus u · p_y."""

    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        return p.cumsum(1).addcmul_(u - 1, p)


@dataclass(frozen=True, kw_only=True)
class RAPS(ClassScore):
    """APS + penalty · max(0, rank(y) - k_reg), which keeps a long tail of classes out."""

    penalty: float | None = None
    k_reg: int | None = None
    grid: ClassVar = {"penalty": (0.01, 0.001, 0.003, 0.03, 0.1, 0.3), "k_reg": (2, 1, 4, 8)}

    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        assert self.penalty is not None and self.k_reg is not None
        return p.cumsum(1).addcmul_(u - 1, p).add_(self.penalty * (rank - self.k_reg).clamp(min=0))


@dataclass(frozen=True, kw_only=True)
class SAPS(ClassScore):
    """u · p_max for the top class, else p_max + penalty · (rank(y) - 2 + u)."""

    penalty: float | None = None
    grid: ClassVar = {"penalty": (0.1, 0.01, 0.02, 0.05, 0.2, 0.4, 0.8)}

    def formula(self, p: Tensor, u: Tensor, rank: Tensor) -> Tensor:
        assert self.penalty is not None
        return torch.where(rank == 1, u * p[:, :1], p[:, :1] + self.penalty * (rank - 2 + u))
