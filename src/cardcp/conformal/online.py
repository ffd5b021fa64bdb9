"""Online conformal prediction, for rows that arrive in time and may drift.

The threshold is a quantile of the latest scores, pushed by the excess of misses,

    push = Σ_t (miss_t - alpha) / horizon.

For sets the push raises the quantile's level, as in adaptive conformal inference (Gibbs and Candès
2021). For intervals it raises the threshold itself, as in conformal PID (Angelopoulos, Candès and
Tibshirani 2023), and the interval also moves with the latest residuals. Either threshold is
infinite from a push of 1 + alpha at the latest. So the excess is bounded, and the share of misses
among T rows is at most alpha + O(1/T), on any sequence.
"""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from cardcp.conformal.base import Method
from cardcp.conformal.number_scores import BoxScore
from cardcp.conformal.regions import Boxes, Region
from cardcp.errors import check_count, check_number, warn
from cardcp.prediction import NumberPrediction, Prediction
from cardcp.randomness import derive_seed

SPANS = (4, 16, 64, 256, 900)  # offsets are taken from this many of the latest residuals
GAIN = 1.5  # a small push raises an interval's threshold by GAIN × push × the scores' spread
LAGS = 4  # the horizon is at least this many times the longest wait for a label, in rows
SET_CREDIT, INTERVAL_CREDIT = 0.08, 0.15  # the most that the push falls below 0
MOST_ISSUED, MOST_UPDATES = 50_000, 10_000  # how many predicted rows and updates are remembered


@dataclass
class Online(Method):
    """Split CP at first, which each `update` then moves.

    A late label counts as a miss if it is outside the region that its row was given at the time.
    So `predict` records the number of labels seen so far, under each row's key and under the sum
    of the batch's keys. If a key is predicted again, its latest record is used.

    Attributes:
        step: How far a miss pushes the threshold: 1 / horizon.
        window: How many of the latest scores the threshold is a quantile of.
        delay: How many rows before each batch still lacked labels when it was predicted. It
            replaces the records of `predict`, for predictions that another process makes.
    """

    step: float = 0.005
    window: int = 300
    delay: int | None = None

    def __post_init__(self) -> None:
        check_number("method.step", self.step, below=1)
        check_count("method.window", self.window, least=10)
        if self.delay is not None:
            check_count("method.delay", self.delay, least=0)
        self._issued: dict[int, int] = {}  # by a row's key, the labels seen when it was predicted

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        prediction, y = self.tune_score(prediction, y)
        scores, residuals = self.score(prediction, y).cpu(), self._residuals(prediction, y)
        offsets = torch.zeros_like(self._offsets(residuals))
        self._issued = {}
        self.state = {
            # The latest rows, with a column of scores for each candidate of `_offsets`.
            "scores": scores[-self._memory :, None].repeat(1, len(offsets)),
            "residuals": residuals[-max(SPANS) :],
            # One entry for calibration, and one for each update since.
            "seen": torch.zeros(1).long(),
            "batches": torch.zeros(1).long(),
            "offsets": offsets[None],
            "chosen": torch.zeros(1).long(),
            "thresholds": self.threshold(scores).cpu()[None],
            # Totals.
            "misses": torch.tensor(0),
            "excess": torch.tensor(0.0).double(),
            "lag": torch.tensor(0),
        }

    def predict(self, prediction: Prediction) -> Region:
        state, device = self.state, prediction.keys.device
        if self.delay is None:
            self._record([*prediction.keys.tolist(), int(prediction.keys.sum())])
        threshold = state["thresholds"][-1].to(device)
        region = self.score.region(prediction, threshold.expand(len(prediction)))
        if not isinstance(self.score, BoxScore):
            return region
        assert isinstance(region, Boxes)
        offset = state["offsets"][-1, state["chosen"][-1]].to(device)
        return Boxes(region.lower + offset, region.upper + offset)

    def update(self, prediction: Prediction, y: Tensor, batch: str | None = None) -> None:
        """Learn from newly labelled rows, oldest first.

        Args:
            prediction: As it was when the rows were predicted.
            y: Their labels.
            batch: The batch's name. A batch with the name of an earlier one is skipped.
        """
        if not len(y):
            return
        if batch is not None and self.knows(batch):
            warn(f"The batch {batch} was given before, so it is skipped.")
            return
        state, alpha, seen = self.state, self.score.alpha, int(self.state["seen"][-1])
        whole = self._issued.get(int(prediction.keys.sum()))  # unlike rows, batches seldom repeat
        each_row = [self._issued.get(key, -1) for key in prediction.keys.tolist()]
        noted = torch.tensor(each_row if whole is None else [whole] * len(y))
        then = noted.where(noted >= 0, seen - (self.delay or 0))
        then = (torch.searchsorted(state["seen"], then, right=True) - 1).clamp(min=0)
        offsets = state["offsets"][then].to(y.device).unbind(1)
        is_box = isinstance(self.score, BoxScore)
        moved = [y - each for each in offsets] if is_box else [y]
        scores = torch.stack([self.score(prediction, each).cpu() for each in moved], 1)
        own = scores.gather(1, state["chosen"][then, None])[:, 0]
        misses = (own > state["thresholds"][then]).sum()
        lag = state["lag"].maximum(seen + len(y) - state["seen"][then].min())
        horizon = max(1 / self.step, LAGS * int(lag))
        credit = INTERVAL_CREDIT if is_box else SET_CREDIT
        excess = (state["excess"] + misses - alpha * len(y)).clamp(min=-credit * horizon)

        scores = torch.cat([state["scores"], scores])[-self._memory :]
        residuals = torch.cat([state["residuals"], self._residuals(prediction, y)])[-max(SPANS) :]
        # Choose the offset with the best interval score: the least mean of the top alpha of scores.
        chosen = scores.topk(math.ceil(alpha * len(scores)), 0).values.mean(0).argmin()
        latest = scores[-self._memory // 3 :, chosen]
        pushed = pushed_threshold if is_box else _pushed_level
        entry = {
            "seen": torch.tensor(seen + len(y)),
            "batches": torch.tensor(0 if batch is None else derive_seed(batch)),
            "offsets": self._offsets(residuals),
            "chosen": chosen,
            "thresholds": pushed(latest, alpha, excess.item() / horizon),
        }
        history = {k: torch.cat([state[k], new[None]])[-MOST_UPDATES:] for k, new in entry.items()}
        totals = {"misses": state["misses"] + misses, "excess": excess, "lag": lag}
        self.state = history | totals | {"scores": scores, "residuals": residuals}

    def unlearned(self, x: Any) -> Tensor:
        """Return a mask of the rows for `update`: all, since only forecasts can tell repeats."""
        return torch.ones(len(x), dtype=torch.bool)

    def knows(self, batch: str) -> bool:
        """Whether a batch of this name has been given."""
        return derive_seed(batch) in self.state["batches"].tolist()

    def fitted(self) -> dict[str, object]:
        seen, misses = int(self.state["seen"][-1]), float(self.state["misses"])
        coverage = 1 - misses / seen if seen else None
        return super().fitted() | {"n_updated": seen, "running_coverage": coverage}

    def tensors(self) -> dict[str, Tensor]:
        issued = torch.tensor([*self._issued.items()], dtype=torch.long).view(-1, 2)
        return super().tensors() | {"issued": issued}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        super().restore(tensors)
        self._issued = dict(self.state.pop("issued").tolist())

    @property
    def _memory(self) -> int:
        return 3 * max(self.window, math.ceil(5 / self.score.alpha))

    def _record(self, keys: list[int]) -> None:
        seen = int(self.state["seen"][-1])
        for key in keys:
            self._issued.pop(key, None)  # so that it moves to the end
            self._issued[key] = seen
        if (spare := len(self._issued) - max(MOST_ISSUED, len(keys))) > MOST_ISSUED:
            self._issued = dict(islice(self._issued.copy().items(), spare, None))

    def _residuals(self, prediction: Prediction, y: Tensor) -> Tensor:
        """Return y less the middle of the proposed box, shape (n, d). Other scores have d = 0."""
        if not isinstance(self.score, BoxScore):
            return torch.zeros(len(y), 0).double()
        assert isinstance(prediction, NumberPrediction)
        box = self.score.proposal(prediction)
        return (y - (box.lower + box.upper) / 2).cpu()

    def _offsets(self, residuals: Tensor) -> Tensor:
        """Return candidate shifts of the next intervals, shape (candidates, d). The first is 0."""
        if not residuals.numel():
            return residuals.new_zeros(1, 0)
        tail = self.score.alpha / (2 * residuals.shape[1])
        levels = residuals.new_tensor([tail, 0.5, 1 - tail])
        quantiles = torch.stack([residuals[-span:].quantile(levels, 0) for span in SPANS])
        medians, middles = quantiles[:-1, 1], quantiles[2:, ::2].mean(1)  # middles allow for skew
        both = middles[1:] + (medians[1] - medians[-1]) / 2
        return torch.cat([0 * medians[:1], medians / 2, medians, middles, both])


def pushed_threshold(scores: Tensor, alpha: float, push: float) -> Tensor:
    """Return an interval's threshold: a 1 - alpha quantile of the scores, moved by the push.

    The quantile is averaged over three windows, and is raised if the very latest scores are high.
    """
    if push >= 1:
        return scores.new_tensor(math.inf)
    windows = [max(len(scores) // part, math.ceil(3 / alpha)) for part in (1, 3, 10)]
    usual = torch.stack([_quantile(scores[-rows:], 1 - alpha) for rows in windows]).mean()
    base = usual.maximum(_quantile(scores[-math.ceil(1.6 / alpha) :], 1 - 1.5 * alpha))
    spread = (base - _quantile(scores, (1 - alpha) / 9)).abs()
    return base + GAIN * spread * push / (1 - max(push, 0)) ** 4


def _pushed_level(scores: Tensor, alpha: float, push: float) -> Tensor:
    """Return a set's threshold: the quantile of the scores at level 1 - alpha + push.

    From level 1 to 2, it goes from the largest score to infinity.
    """
    level, finite = 1 - alpha + push, scores[scores.isfinite()]
    if level <= 1:
        return _quantile(scores, level)
    if level >= 2 or not len(finite):
        return scores.new_tensor(math.inf)
    return finite.max() + (finite.max() - finite.min()) * (level - 1) / (2 - level)


def _quantile(scores: Tensor, level: float) -> Tensor:
    return scores.kthvalue(min(max(math.ceil((len(scores) + 1) * level), 1), len(scores))).values
