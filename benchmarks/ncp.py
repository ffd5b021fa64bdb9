"""How NCP's time and memory grow with the rows, with everything left to be tuned.

Each case calibrates on n rows and predicts n more, on one thread, in a process of its own. Memory
is read from Linux.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Targets
from benchmarks.speed import memory
from cardcp import ConformalClassifier, ConformalRegressor

ALPHA, FEATURES, CLASSES = 0.1, 64, 20
REPEATS = {2000: 7, 20_000: 3, 200_000: 1}  # by the number of rows

Rows = tuple[Tensor, Tensor, Tensor]
"""A model's outputs, the true y, and the features."""


class Result(NamedTuple):
    seconds: float
    added_megabytes: float
    peak_megabytes: float
    size: float
    coverage: float
    plain_size: float


def draw_features(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return four hidden causes, and features that mix them as a network's last layer would."""
    mixing = torch.randn(4, FEATURES, generator=generator) / 2
    causes = torch.randn(n, 4, generator=generator)
    return causes, (causes @ mixing).relu_()


def draw_numbers(n: int, generator: torch.Generator) -> Rows:
    """The predicted mean is right, and the noise varies with two causes."""
    causes, features = draw_features(n, generator)
    noise = (0.7 * causes[:, 1] + 0.5 * (2 * causes[:, 2]).sin()).exp()
    return causes[:, 0], causes[:, 0] + noise * torch.randn(n, generator=generator), features


def draw_classes(n: int, generator: torch.Generator) -> Rows:
    """The logits are too sure for some rows and too unsure for others, by one cause."""
    slopes = 2 * torch.randn(3, CLASSES, generator=generator)
    causes, features = draw_features(n, generator)
    logits = causes[:, :3] @ slopes
    chances = (logits * (0.8 * causes[:, 3:]).exp()).softmax(1)
    return logits, chances.multinomial(1, generator=generator)[:, 0], features


def intervals(method: str, known: Rows, new: Rows) -> tuple[float, float]:
    """Return the mean size and the coverage."""
    bands = ConformalRegressor(method, ALPHA).calibrate(*known)
    (low, high), y = bands.predict_interval(new[0], new[2]).T, new[1].numpy()
    return (high - low).mean(), ((low <= y) & (y <= high)).mean()


def sets(method: str, known: Rows, new: Rows) -> tuple[float, float]:
    """Return the mean size and the coverage."""
    found = ConformalClassifier(method, "aps", ALPHA).calibrate(*known).predict_set(new[0], new[2])
    return found.sum(1).mean(), found[range(len(found)), new[1].numpy()].mean()


TASKS: dict[str, tuple[Callable[..., Rows], Callable[..., tuple[float, float]]]] = {
    "numbers": (draw_numbers, intervals),
    "classes": (draw_classes, sets),
}


def measure(task: str, n: int) -> Result:
    torch.set_num_threads(1)
    draw, regions = TASKS[task]
    rows = draw(2 * n, torch.Generator().manual_seed(0))
    known, new = zip(*(part.split(n) for part in rows), strict=True)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    inputs, best = memory("VmRSS"), math.inf
    for _ in range(REPEATS[n]):
        start = time.process_time()
        size, coverage = regions("ncp", known, new)
        best = min(best, time.process_time() - start)
    peak = memory("VmHWM")
    plain_size, _ = regions("cp", known, new)
    return Result(best, 1000 * (peak - inputs), 1000 * peak, size, coverage, plain_size)


def main() -> None:
    targets = Targets()
    for task in TASKS:
        print(f"\n{task}: rows", *Result._fields)
        results: list[Result] = []
        for n in REPEATS:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results.append(process.submit(measure, task, n).result())
            print(f"{n:7}", *(f"{value:9.3f}" for value in results[-1]), flush=True)
        for n, fewer, found in zip(list(REPEATS)[1:], results, results[1:], strict=False):
            name, error = f"{n:,} rows", math.sqrt(ALPHA * (1 - ALPHA) * 3 / n)
            targets.check(f"{name}, time over a tenth's", found.seconds / fewer.seconds, high=15)
            targets.check(f"{name}, MB above the inputs", found.added_megabytes, high=400)
            targets.check(f"{name}, coverage", found.coverage, low=1 - ALPHA - 3 * error)
            targets.check(f"{name}, size over CP's", found.size / found.plain_size, high=0.95)
    targets.finish()


if __name__ == "__main__":
    main()
