"""Mean coverage over random splits, for every guaranteed method and score, on synthetic rows.

The models are wrong on purpose: the classifier is overconfident, and the distribution of the
numbers is too narrow. `classwise` is judged by its worst class. `hdr` needs a trained joint
density, so `benchmarks.joint` measures it.
"""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Targets
from cardcp.conformal.builtin import METHODS, SCORES
from cardcp.distributions.draws import Draws
from cardcp.errors import CardcpWarning
from cardcp.prediction import ClassPrediction, LabelPrediction, NumberPrediction, Prediction

ALPHA, CLASSES, TEST_ROWS = 0.1, 5, 300
SPLITS = {20: 400, 200: 150, 2000: 30}  # by the number of calibration rows
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "cp": ("cp", {}),
    "ncp": ("ncp", {}),
    "ncp k=50": ("ncp", {"k": 50}),
    "ncp radius=1": ("ncp", {"radius": 1.0}),
    "classwise": ("classwise", {}),
}


class Coverage(NamedTuple):
    mean: float
    error: float
    infinite_share: float


def draw_rows(task: str, n: int, generator: torch.Generator) -> tuple[Prediction, Tensor]:
    """Rows whose first feature says how hard they are."""
    features = torch.randn(n, 2, generator=generator)
    scale, keys = features[:, :1].exp().sqrt(), torch.randint(2**62, (n,), generator=generator)
    if task == "classification":
        logits = 3 * torch.randn(n, CLASSES, generator=generator)
        y = (logits / (2 * scale)).softmax(1).multinomial(1, generator=generator)[:, 0]
        return ClassPrediction(logits, keys, features=features), y
    if task == "multilabel":
        logits = 3 * torch.randn(n, CLASSES, generator=generator)
        y = (logits / (2 * scale)).sigmoid().bernoulli(generator=generator).long()
        return LabelPrediction(logits, keys, logits > 0, features=features), y
    noise = torch.randn(n, 101, 1, generator=generator, dtype=torch.float64)
    draws = Draws(0.7 * noise[:, 1:])
    return NumberPrediction(draws.mean, keys, None, draws, features=features), scale * noise[:, 0]


def measure(variant: str, score: str, n: int, splits: int, empty: str = "allow") -> Coverage:
    (kind, settings), task = VARIANTS[variant], SCORES[score].task
    generator, shares, infinite = torch.Generator().manual_seed(n), [], []
    for split in range(splits):
        method = METHODS[kind](SCORES[score](alpha=ALPHA, empty=empty), split, **settings)
        with warnings.catch_warnings(action="ignore", category=CardcpWarning):
            method.calibrate(*draw_rows(task, n, generator))
        prediction, y = draw_rows(task, TEST_ROWS, generator)
        region = method.predict(prediction)
        covered = region.covers(y).double()
        groups = [covered[y == c] for c in range(CLASSES)] if kind == "classwise" else [covered]
        shares.append(torch.stack([group.mean() for group in groups]))
        everything = math.inf if task == "regression" else CLASSES
        infinite.append((region.size == everything).double().mean().item())
    by_group = torch.stack(shares)
    worst = by_group[:, by_group.mean(0).argmin()]
    return Coverage(worst.mean().item(), worst.std().item() / splits**0.5, sum(infinite) / splits)


def combinations() -> Iterator[tuple[str, str]]:
    for variant in VARIANTS:
        for score, cls in SCORES.items():
            reads_these_rows = score not in ("hdr", "band")  # they need several targets, or paths
            if reads_these_rows and (variant != "classwise" or cls.task == "classification"):
                yield variant, score


def main() -> None:
    torch.set_num_threads(1)
    targets = Targets()
    for n, splits in SPLITS.items():
        for variant, score in combinations():
            mean, error, infinite = measure(variant, score, n, splits)
            high = 1 - ALPHA + 0.02 if n == 2000 and variant != "classwise" else math.inf
            name = f"{n} rows, {variant}, {score} (± {error:.3f}; {infinite:.0%} keep every y)"
            targets.check(name, mean, round(1 - ALPHA - 3 * error, 4), high)
            sys.stdout.flush()
    targets.finish()


if __name__ == "__main__":
    main()
