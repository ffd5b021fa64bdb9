"""The mean under skewed and heavy-tailed targets: CARD beside f_φ alone, over five seeds."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.stats import betabinom

from benchmarks.harness import Targets
from cardcp import CARDRegressor

Array = NDArray[np.float64]
TRAIN, CALIBRATION, TEST, SEEDS = 600, 500, 2000, 5


def lognormal(sigma: float, signal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    return np.exp(random.normal(signal, sigma)), np.exp(signal + sigma**2 / 2)


def pareto(signal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    return np.exp(signal) * (1 + random.pareto(2.5, len(signal))), np.exp(signal) * 2.5 / 1.5


def student(signal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    return signal + random.standard_t(2.5, len(signal)), signal


def zero_inflated(signal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    y, mean = lognormal(1, signal, random)
    return y * (random.random(len(y)) < 0.3), 0.3 * mean


def one_wild(signal: Array, random: np.random.Generator) -> tuple[Array, Array]:
    mean = 1 + 0.2 * signal
    return np.r_[1e9, random.normal(mean[1:], 0.1)], mean


SHAPES: dict[str, Callable[[Array, np.random.Generator], tuple[Array, Array]]] = {
    **{f"lognormal {sigma}": partial(lognormal, sigma) for sigma in (0.5, 1, 2, 3)},
    "Pareto 2.5": pareto,
    "Student 2.5": student,
    "zero-inflated": zero_inflated,
    "one wild value": one_wild,
}


def table(shape: str, seed: int) -> tuple[Array, Array, Array]:
    """Return x, y and the true mean of y."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(TRAIN + CALIBRATION + TEST, 4))
    return x, *SHAPES[shape](x[:, 0] + np.sin(2 * x[:, 1]), random)


def measure(shape: str, seed: int) -> dict[str, float]:
    x, y, truth = table(shape, seed)
    train, calibration, test = np.split(np.arange(len(y)), [TRAIN, TRAIN + CALIBRATION])
    found = {}
    for kind in ("prior", "card"):
        model = CARDRegressor(seed, model=kind, device="cpu").fit(x[train], y[train])
        mean = model.calibrate(x[calibration], y[calibration]).predict(x[test])
        found[f"{kind} RMSE"] = np.sqrt(np.mean((mean - y[test]) ** 2))
        found[f"{kind} covers"] = model.covers(x[test], y[test]).mean()
        found[f"{kind} from truth"] = np.abs(mean - truth[test]).mean() / np.abs(truth[test]).mean()
    return found | {"ratio": found["card RMSE"] / found["prior RMSE"]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = pd.DataFrame({(s, i): measure(s, i) for s in SHAPES for i in range(SEEDS)}).T
    shapes = runs.groupby(level=0, sort=False)
    print(shapes.mean().assign(ratio=shapes.ratio.max()).to_string(float_format="{:.3g}".format))
    targets = Targets()
    targets.check("worst RMSE of CARD over f_φ's", runs.ratio.max(), high=1.1)
    chance = betabinom(TEST, 0.9 * (CALIBRATION + 1), 0.1 * (CALIBRATION + 1))
    targets.check("lowest coverage", runs["card covers"].min(), chance.ppf(0.05 / len(runs)) / TEST)
    targets.finish()
