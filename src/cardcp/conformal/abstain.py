"""Answering only where the error among the answers is at most α, with probability 1 - δ.

This is Learn then Test (Angelopoulos, Bates, Candès, Jordan and Lei, 2021). Each threshold on the
top probability has the hypothesis that its answers err more often than α, and an exact binomial
test. Tuning rows choose the thresholds, and the other rows test them from strict to lax. A
rejected hypothesis adds its significance level to the next (Wiens, 2003), so the chance of any
false rejection is at most δ.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.special import bdtr
from torch import Tensor
from torch.nn.functional import pad

from cardcp.conformal.base import MOST_TUNING_ROWS, Method
from cardcp.conformal.class_scores import ClassScore
from cardcp.conformal.regions import LabelSets
from cardcp.conformal.temperature import fit_temperature
from cardcp.errors import UnsuitableError, check_number, warn
from cardcp.prediction import ClassPrediction, Prediction, Task
from cardcp.randomness import derive_seed

TUNING = 0.125  # the share of the rows beyond twice `answers_needed` that are tuning rows
FEWEST_FOR_TEMPERATURE = 50
# Shares of δ for the thresholds before the most promising one, and for answering every row.
STRICTER, LAXEST = 0.1, 0.05


@dataclass(frozen=True)
class Answers(LabelSets):
    """Sets of the top class where a row is `accepted`, and of every class elsewhere.

    Attributes:
        confidence: The log odds of the top class, shape (n,).
    """

    accepted: Tensor
    confidence: Tensor


@dataclass(kw_only=True)
class Abstain(Method):
    """Answers a row if its top class is probable enough. The score gives alpha and the temperature.

    Attributes:
        delta: The chance, over the draw of the calibration rows, that the error exceeds alpha.
    """

    delta: float = 0.1

    def __post_init__(self) -> None:
        check_number("method.delta", self.delta, below=1)

    @property
    def guaranteed(self) -> bool:
        return False  # it bounds the error of the answers, and does not bound coverage

    def check_fits(self, task: Task, has_distribution: bool) -> None:
        if task != "classification":
            raise UnsuitableError("method=abstain is for one class a row. Use method=cp or ncp.")
        super().check_fits(task, has_distribution)
        if getattr(self.score, "recalibration", None) == "neighbours":
            raise UnsuitableError("method=abstain takes no score.recalibration. Leave it out.")

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        assert isinstance(prediction, ClassPrediction) and isinstance(self.score, ClassScore)
        self._check_context(prediction)
        alpha, n, needed = self.score.alpha, len(y), answers_needed(self.score.alpha, self.delta)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "calibration"))
        count = min(int(TUNING * max(0, n - 2 * needed)), MOST_TUNING_ROWS)
        tuning, rest = torch.randperm(n, generator=generator).to(y.device).tensor_split([count])
        if self.score.temperature is None:
            logits, enough = prediction.logits[tuning], count >= FEWEST_FOR_TEMPERATURE
            temperature = fit_temperature(lambda t: logits / t, y[tuning]) if enough else 1.0
            self.score = replace(self.score, temperature=temperature)

        confidence, wrong = self._confidence(prediction).cpu(), (prediction.label != y).cpu()
        tuning, rest, self.n_level = tuning.cpu(), rest.cpu(), n - count
        thresholds, shares = _sequence(confidence[tuning], wrong[tuning], alpha, needed / len(rest))
        levels = self.delta * shares
        found = learn_then_test(confidence[rest], wrong[rest], thresholds, levels, alpha)
        self.state = {"threshold": torch.tensor(found, dtype=torch.float64)}
        if n < needed:
            warn(
                f"alpha={alpha} with delta={self.delta} needs at least {needed:,} calibration "
                f"rows, and there are {n:,}, so nothing is answered. Add rows, or raise alpha."
            )
        elif found == math.inf:
            warn(
                f"These {n:,} rows do not show an error of at most {alpha} at any confidence, so "
                f"nothing is answered. That needs {needed:,} confident rows without an error, or "
                "more with some. Add rows, or raise alpha."
            )

    def predict(self, prediction: Prediction) -> Answers:
        assert isinstance(prediction, ClassPrediction)
        self._check_context(prediction)
        confidence = self._confidence(prediction)
        accepted = confidence >= self.state["threshold"].item()
        classes = torch.arange(prediction.logits.shape[1]).to(accepted.device)
        top = prediction.label[:, None] == classes
        return Answers(top | ~accepted[:, None], accepted, confidence)

    def fitted(self) -> dict[str, Any]:
        odds = self.state["threshold"]
        return super().fitted() | {"threshold": odds.sigmoid().item() if odds < math.inf else None}

    def _confidence(self, prediction: ClassPrediction) -> Tensor:
        """Return the label's log odds, which stay apart where probabilities round to 1."""
        logits = prediction.logits.double() / getattr(self.score, "temperature", 1.0)
        label = prediction.label[:, None]
        others = logits.scatter(1, label, -math.inf).logsumexp(1)
        return (logits.gather(1, label)[:, 0] - others).float().nan_to_num().double()


def accepted(region: Any) -> Tensor:
    if not isinstance(region, Answers):
        raise UnsuitableError('Only method="abstain" accepts or declines rows. Calibrate with it.')
    return region.accepted


def answers_needed(alpha: float, delta: float) -> int:
    """Return the least n for which no error in n answers rejects the hypothesis."""
    return math.ceil(math.log(delta) / math.log1p(-alpha))


def learn_then_test(
    confidence: Tensor, wrong: Tensor, thresholds: Tensor, levels: Tensor, alpha: float
) -> float:
    """Return the last of some falling thresholds that passes its test, or infinity if none does.

    Args:
        levels: Each test's own significance level. They sum to δ.
    """
    rising, order = confidence.sort()
    answers = len(wrong) - torch.searchsorted(rising, thresholds)
    errors = pad(wrong[order].flip(0).cumsum(0), (1, 0))[answers]
    p_values = bdtr(errors.numpy(), answers.numpy(), alpha)
    found, level = math.inf, 0.0
    for threshold, own, p in zip(thresholds.tolist(), levels.tolist(), p_values, strict=True):
        level += own
        if level > 0 and p <= level:
            found = threshold
        else:
            level = 0.0
    return found


def _sequence(
    confidence: Tensor, wrong: Tensor, alpha: float, least: float
) -> tuple[Tensor, Tensor]:
    """From tuning rows, return the thresholds to test, and their shares of δ.

    Most of δ goes to the threshold whose test is likeliest to pass, among those that answer a share
    `least` of the rows or more. The tuning rows have too few errors to find it. So their error rate
    is averaged with the one that the probabilities predict, unless that is never below alpha.
    """
    falling, order = confidence.sort(descending=True)
    thresholds = pad(falling[:-1].lerp(falling[1:], 0.5), (0, 1), value=-math.inf)
    levels = torch.zeros_like(thresholds)
    if len(thresholds) == 1:
        return thresholds, levels + 1
    counts, first = torch.arange(1, len(falling) + 1), int(least * len(falling))
    seen = wrong[order].cumsum(0) / counts
    errors = (seen + (-falling).sigmoid().cumsum(0) / counts) / 2
    errors = errors if (errors[first:] < alpha).any() else seen
    start = first + int(((alpha - errors) * counts.sqrt())[first:].argmax())
    levels[first : start + 1] = STRICTER / (start + 1 - first)
    levels[start] += 1 - STRICTER - LAXEST
    levels[-1] += LAXEST
    return thresholds, levels
