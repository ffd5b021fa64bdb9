"""Joint regions on the six published tables, on a known distribution, and on small skewed tables.

    python -m benchmarks.joint [case ...] [--splits 5] [--keep runs/joint]

Each finished fit is kept, so the same command goes on from where it stopped.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.stats import norm
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_predict
from sklearn.multioutput import MultiOutputRegressor

from benchmarks.harness import Targets
from cardcp import CARDRegressor
from cardcp.metrics.coverage import DIRECTIONS, worst_slab
from cardcp.runs.registry import Registry

Array = NDArray[np.float64]
Parts = list[tuple[Array, Array]]
"""x and y of the training, calibration and test rows."""

REACH = {"bias": 0.73, "casp": 0.97, "house": 0.70, "taxi": 2.60, "rf1": 0.14, "scm20d": 1.20}
MEASURED = 500  # test rows whose volumes are estimated. Coverage is of all


def table(name: str, split: int, **keys: Any) -> Parts:
    registry = Registry()
    keys |= {"kind": name, "split": split, "test": 0.1, "calibration": 0.1111}
    data = registry.build({"data": registry.defaults("data", name) | keys}, "data")
    data.setup()
    parts = data.train_rows, data.calibration_rows, data.test_rows
    return [(rows.x.numpy(), rows.y.numpy()) for rows in parts]


def shuffled(x: Array, y: Array, train: int, calibration: int, split: int) -> Parts:
    order = np.random.default_rng(split).permutation(len(y))[: train + calibration + 1000]
    return [(x[rows], y[rows]) for rows in np.split(order, [train, train + calibration])]


def own_units(name: str, train: int, split: int) -> Parts:
    return shuffled(*table(name, 0, normal_scores=False)[0], train, 500, split)


def diabetes(split: int) -> Parts:
    x, y = load_diabetes(return_X_y=True, scaled=False)
    return shuffled(np.delete(x, [2, 3], 1), np.c_[y, x[:, 2:4]], 200, 120, split)


def costs(split: int) -> Parts:
    """Four lognormal amounts that share a factor."""
    random = np.random.default_rng(split)
    x, noise = random.normal(size=(1800, 5)), random.normal(size=(1800, 5))
    y = np.exp(0.6 * x[:, :4] + 0.7 * noise[:, 4:] + 0.4 * noise[:, :4])
    return shuffled(x, y, 300, 500, split)


def gaussian(split: int) -> Parts:
    """Five correlated targets with constant noise, for which an ellipsoid is right."""
    random = np.random.default_rng(split)
    x, noise = random.normal(size=(1800, 6)), random.normal(size=(1800, 5))
    return shuffled(x, np.tanh(x[:, :5]) + noise.cumsum(1), 300, 500, split)


def measured(parts: Parts, denoiser: str = "auto") -> dict[str, float]:
    train, calibration, (x, y) = parts
    start = time.process_time()
    model = CARDRegressor(denoiser=denoiser, device="cpu").fit(*train)
    found = {"fit s": time.process_time() - start}
    found |= {key: model.validation_metrics_[f"denoiser_{key}"] for key in ("kept", "gain")}
    directions = np.random.default_rng(0).normal(size=(x.shape[1], DIRECTIONS))
    projections = (x - x.mean(0)) / (x.std(0) + 1e-12) @ directions
    some = x[np.random.default_rng(0).permutation(len(x))[:MEASURED]]
    for score in ("density", "hdr"):
        start = time.process_time()
        model.calibrate(*calibration, score=score)
        found[f"{score} ms"] = 1000 * (time.process_time() - start) / len(calibration[1])
        covered = model.covers(x, y)
        found[score] = np.mean(model.region_size(some) ** (1 / y.shape[1]))
        found[f"{score} covers"] = covered.mean()
        found[f"{score} slab"] = worst_slab(projections, covered) or math.nan
    return found


def beside_mixture(load: Callable[[int], Parts], split: int) -> dict[str, float]:
    """Where the network is dropped, the model is the mixture alone."""
    found = measured(parts := load(split))
    return found | {"mixture": (measured(parts, "mixture") if found["kept"] else found)["density"]}


def beside_ellipsoid(load: Callable[[int], Parts], split: int) -> dict[str, float]:
    """The ellipsoid has the covariance of the trees' out-of-fold errors, and is calibrated."""
    train, (x, y), _ = parts = load(split)
    trees = MultiOutputRegressor(HistGradientBoostingRegressor(learning_rate=0.05, max_depth=4))
    covariance, d = np.cov((train[1] - cross_val_predict(trees, *train, cv=3)).T), y.shape[1]
    errors = y - trees.fit(*train).predict(x)
    squared = np.sort((errors * np.linalg.solve(covariance, errors.T).T).sum(1))
    ball = d / 2 * math.log(math.pi * squared[math.ceil(0.9 * (len(y) + 1)) - 1])
    side = math.exp((ball - math.lgamma(d / 2 + 1) + np.linalg.slogdet(covariance)[1] / 2) / d)
    found = measured(parts)
    return found | {"ellipsoid": side, "ratio": found["density"] / side}


def known(split: int) -> dict[str, float]:
    """Eight targets: one has two modes, and each other is bent around the one before it."""
    random, n, train = np.random.default_rng(split), 11_000, 10_000
    x, z = random.uniform(-1, 1, (n, 4)), random.normal(size=(n, 8))
    share, size = 0.5 + 0.3 * x[:, 0], np.exp(0.5 * x[:, 1:2])
    z[:, 0] = np.where(random.random(n) < share, 1, -1) + 0.4 * z[:, 0]
    first = share * norm.pdf(z[:, 0], 1, 0.4) + (1 - share) * norm.pdf(z[:, 0], -1, 0.4)
    truth = np.log(first) + norm.logpdf(z[:, 1:]).sum(1) - 8 * np.log(size[:, 0])
    bent = z + np.c_[np.zeros(n), 0.6 * z[:, :-1] + 0.4 * z[:, :-1] ** 2]
    y = np.sin(2 * np.tile(x, 2) + np.arange(8)) + size * bent
    found = {}
    for name in ("auto", "mixture"):
        model = CARDRegressor(denoiser=name, device="cpu").fit(x[:train], y[:train])
        found[name] = (truth[train:] - model.log_prob(x[train:], y[train:])).mean() / 8
        found.setdefault("kept", model.validation_metrics_["denoiser_kept"])
        if not found["kept"]:
            return found | {"mixture": found["auto"]}
    return found


SMALL = {"diabetes": diabetes, "costs": costs, "gaussian": gaussian}
SMALL |= {f"small_{k}": partial(own_units, k, 500) for k in ("house", "casp", "rf1")}
GROUPS: dict[str, dict[str, Callable[[int], dict[str, float]]]] = {
    "Mean volume^(1/d) at 90%": {k: partial(beside_mixture, partial(table, k)) for k in REACH},
    "Split by time": {
        f"{k}_by_time": partial(beside_mixture, partial(table, k, time="row"))
        for k in ("rf1", "scm20d")
    },
    "NLL above the truth's, a target": {"known": known},
    "In their own units": {k: partial(beside_ellipsoid, load) for k, load in SMALL.items()},
}


def kept(path: Path, work: Callable[[], dict[str, float]]) -> dict[str, float]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({key: float(value) for key, value in work().items()}))
    return json.loads(path.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {name: case for group in GROUPS.values() for name, case in group.items()}
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--keep", type=Path, default=Path("runs/joint"))
    asked, targets = parser.parse_args(), Targets()
    torch.set_num_threads(1)
    runs = {
        (name, i): kept(asked.keep / f"{name}-{i}.json", partial(cases[name], i))
        for i in range(asked.splits)
        for name in asked.cases
        if not (i and name.endswith("by_time"))  # there is only one such split
    }
    means = pd.DataFrame(runs).T.groupby(level=0).mean()
    for title, group in GROUPS.items():
        if names := [name for name in group if name in means.index]:
            print(f"{title}\n{means.loc[names].dropna(axis=1, how='all').round(3).to_string()}\n")
    for name, row in means.iterrows():
        if name in REACH:
            targets.check(f"{name}, volume^(1/d)", row["density"], high=REACH[name])
            targets.check(f"{name}, CPU-seconds to fit", row["fit s"], high=240)
            targets.check(f"{name}, ms a row to calibrate", row["density ms"], high=5)
        elif name == "known":
            targets.check("NLL above the truth's, a target", row["auto"], high=0.05)
    if "ratio" in means:
        targets.check("largest side over the ellipsoid's", means.ratio.max(), high=1)
        targets.check("mean side over the ellipsoid's", means.ratio.mean(), high=0.85)
    targets.finish()
