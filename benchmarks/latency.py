"""Prediction's CPU time on one thread, beside a pair of 500-tree LightGBM quantile models.

python -m benchmarks.latency FOLDER [intervals | onnx | start | accuracy | file]

Models are trained into FOLDER once, and read from it afterwards. It needs the extras `lightgbm`
and `onnx`.
"""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import torch

import cardcp
from benchmarks.harness import Targets, command
from benchmarks.scale import write_table
from cardcp.diffusion.samplers import ClosedForm, ProbabilityFlow

TABLES = {"power": "power-plant", "protein": "protein-tertiary-structure", "wide": None}
# Trained on Power's first 6,000 rows, the correction gains a little. Given only one Gaussian for
# a target with two modes, it gains enough to be kept, and is distilled.
TABLES |= {"power_6000": "power-plant", "two_modes": "power-plant"}
SETTINGS = {"two_modes": {"model.diffusion.components": 1}}
STARTS = {
    "onnx": "import onnxruntime as o; s = o.InferenceSession(sys.argv[1] + '.onnx');"
    "s.run(None, {each.name: numpy.ones(1) for each in s.get_inputs()})",
    "load": "import cardcp; m = cardcp.load(sys.argv[1]);"
    "m.predict_interval(numpy.ones((1, m.n_features_in_)))",
}


def split(folder: Path, name: str) -> list[tuple[pd.DataFrame, pd.Series]]:
    """Return 70% of a table's rows to train on, 10% to calibrate on and 20% to predict."""
    if source := TABLES[name]:
        root = Path(os.environ.get("CARDCP_DATA", "data"))
        table = pd.DataFrame(np.loadtxt(root / "UCI_Datasets" / source / "data/data.txt"))
    else:
        if not (path := folder / "wide.csv").exists():
            write_table(path, 50_000, 90)
        table = pd.read_csv(path, engine="pyarrow")
    table = table.rename(columns="c{}".format)
    if name == "two_modes":
        table["c4"] += np.random.default_rng(0).choice([-15, 15], len(table))
    a, b = int(0.7 * len(table)), int(0.8 * len(table))
    table, a = (table, 6000) if name == "power_6000" else (table.sample(frac=1, random_state=0), a)
    return [(part.iloc[:, :-1], part.iloc[:, -1]) for part in (table[:a], table[a:b], table[b:])]


def ours(folder: Path, name: str) -> Any:
    if not (folder / name).exists():
        train, calibration, _ = split(folder, name)
        model = cardcp.CARDRegressor(settings=SETTINGS.get(name)).fit(*train)
        kept, gain = (model.validation_metrics_[f"denoiser_{key}"] for key in ("kept", "gain"))
        print(f"       {name}: the correction gains {gain or 0:.2%}, and is kept: {kept}")
        model.calibrate(*calibration).save(folder / name)
    return cardcp.load(folder / name)


def exported(folder: Path, name: str) -> Any:
    if not (path := folder / f"{name}.onnx").exists():
        ours(folder, name).export(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def quantile_pair(x: pd.DataFrame, y: pd.Series) -> list[Any]:
    keys: dict[str, Any] = {"objective": "quantile", "n_estimators": 500}
    keys |= {"n_jobs": 1, "verbose": -1}
    return [lightgbm.LGBMRegressor(alpha=alpha, **keys).fit(x, y) for alpha in (0.05, 0.95)]


def peer(folder: Path, name: str) -> list[Any]:
    if not (path := folder / f"{name}.joblib").exists():
        joblib.dump(quantile_pair(*split(folder, name)[0]), path)
    return joblib.load(path)


def seconds(work: Callable[[], object], repeats: int) -> float:
    """Return the least CPU time of one call, after a first that fills any caches."""
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times[1:])


def both(pair: list[Any], x: Any) -> list[Any]:
    return [each.predict(x) for each in pair]


def beside_peer(work: Callable[[], object], pair: list[Any], rows: Any) -> list[float]:
    """Return the µs a row of our work, and of the peer's on the same rows."""
    repeats = 5 if len(rows) > 1 else 200
    return [1e6 * seconds(each, repeats) / len(rows) for each in (work, partial(both, pair, rows))]


def feed_of(session: Any, rows: pd.DataFrame) -> dict[str, Any]:
    return {each.name: rows[each.name].to_numpy(float) for each in session.get_inputs()}


def intervals(folder: Path, targets: Targets) -> None:
    for name in TABLES:
        model, pair, x = ours(folder, name), peer(folder, name), split(folder, name)[2][0][:2048]
        cases: dict[str, Any] = {"batch": x, "frame row": x[:1], "array row": x[:1].to_numpy()}
        for label, rows in cases.items():
            a, b = beside_peer(partial(model.predict_interval, rows), pair, rows)
            targets.check(f"{name}, {label}: {a:.0f} µs a row over {b:.0f}", a / b, high=1)
        layers = [p for p in model.predictor_.model.parameters() if p.ndim == 3 and p.shape[1] > 1]
        pairs = [(w.new_ones(len(w), 256, w.shape[1]), w.detach()) for w in layers]
        bare = sum(seconds(partial(torch.bmm, *each), 5) for each in pairs) / 256
        print(f"       {name}: the networks' bare matrix products take {1e6 * bare:.0f} µs a row")


def onnx(folder: Path, targets: Targets) -> None:
    for name in TABLES:
        session, pair, (x, y) = exported(folder, name), peer(folder, name), split(folder, name)[2]
        for label, rows, most in ("batch", x[:2048], 0.5), ("one row", x[:1], 0.25):
            a, b = beside_peer(partial(session.run, None, feed_of(session, rows)), pair, rows)
            targets.check(f"{name}, ONNX, {label}: {a:.0f} µs a row over {b:.0f}", a / b, high=most)
        own = np.column_stack(session.run(["lower", "upper"], feed_of(session, x)))
        wanted = ours(folder, name).predict_interval(x)
        error = 100 * (abs(own - wanted) / np.diff(wanted)).max()
        targets.check(f"{name}: the greatest change of an end, % of the length", error, high=0.1)
        a, b = (y.between(*ends.T).mean() for ends in (own, wanted))
        targets.check(f"{name}: coverage {a:.4f}, less Python's", a - b, 0, 0)


def start(folder: Path, targets: Targets) -> None:
    """From the start of a new Python to its first answer."""
    report = (
        "print(time.process_time(), open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    for name in TABLES:
        exported(folder, name)
        found = []
        for code in STARTS.values():
            line = [sys.executable, "-Wignore", "-c", f"import sys, time, numpy; {code}; {report}"]
            runs = [subprocess.check_output([*line, folder / name]).split() for _ in range(3)]
            found.append(np.array(runs, float).min(0) / [1, 1024])
        (a, memory), (b, loaded) = found
        targets.check(f"{name}: ONNX starts in {a:.2f} s, over load's {b:.1f}", a / b, high=0.1)
        targets.check(f"{name}: its MB, where load takes {loaded:.0f}", memory, high=100)


def accuracy(folder: Path, targets: Targets) -> None:
    """Compare the closed form with the ODE, on the same rows and noise."""
    for name in TABLES:
        model, (x, truth), found = ours(folder, name), split(folder, name)[2], []
        x, y, levels = x[:500], truth[:500].to_numpy()[:, None], (np.arange(50) + 0.5) / 50
        for sampler in (ClosedForm(16), ProbabilityFlow(16)):
            model.predictor_.sampling = replace(model.predictor_.sampling, sampler=sampler)
            errors = y - (quantiles := model.predict_quantiles(x, levels))
            crps = 2 * (errors * (levels - (errors < 0))).mean()
            found.append([crps, (quantiles[:, -3] - quantiles[:, 2]).mean()])
        for label, a, b in zip(("CRPS", "90% length"), *found, strict=True):
            targets.check(f"{name}: change of {label}, %", 100 * (a / b - 1), -0.5, 0.5)


def file(folder: Path, targets: Targets) -> None:
    ours(folder, "power")
    x, costs = split(folder, "power")[2][0], []
    keys = f"run={folder}/power", f"input={folder}/rows.csv", f"output={folder}/predictions.csv"
    for rows in (100_000, 1_000_000):
        x.sample(rows, replace=True, random_state=0).to_csv(folder / "rows.csv", index=False)
        costs.append(command("predict", *keys))
    small, large = costs
    targets.check("CPU seconds for a million rows", large.cpu_seconds, high=120)
    targets.check("growth of memory", large.gigabytes / small.gigabytes, high=1.02)
    two = command("predict", *keys, "trainer=ddp_cpu", "trainer.devices=2")
    targets.check("speed on two cores", large.seconds / two.seconds, low=1.7)


def main() -> None:
    folder, targets = Path(sys.argv[1]).absolute(), Targets()
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "X does not have valid feature names")  # the peer's
    parts = {part.__name__: part for part in (intervals, onnx, start, accuracy, file)}
    for name in sys.argv[2:] or parts:
        parts[name](folder, targets)
    targets.finish()


if __name__ == "__main__":
    main()
