"""Forecasts of the five data sets, against their targets.

    python -m benchmarks.forecasting [runs]    # accuracy and coverage, over three seeds
    python -m benchmarks.forecasting cost      # time and memory, on M4 hourly

The first runs `experiment=forecasting denoiser.depth=2` into the folder `runs`, or resumes it.
Each Gaussian then takes its diffusion's f_φ, so that the two differ in nothing else.
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml

import cardcp
from benchmarks.harness import Targets, command, kept, trained
from cardcp.data.download import data_folders

ACCURACY = {"m4_hourly": ("wql", 0.023), "m4_weekly": ("wql", 0.038), "etth2": ("crps", 0.26)}
SHOWN = ("wql", "prior_wql", "naive_wql", "gaussian_wql", "crps", "prior_crps", "naive_crps")
BANDS = {"coverage": "size", "path_coverage": "path_size", "total_coverage": "total_size"}


def main() -> None:
    targets = Targets()
    if sys.argv[1:] == ["cost"]:
        cost(targets)
    else:
        accuracy(targets, Path(*sys.argv[1:] or ["runs"]))
    targets.finish()


def accuracy(targets: Targets, runs: Path) -> None:
    command("train", "experiment=forecasting", "denoiser.depth=2", f"runs={runs}")
    found = pd.DataFrame(results(path.parent, runs) for path in runs.glob("*/card-*/metrics.json"))
    for name in sorted(set(found.data)):
        mean = (seeds := found[found.data == name]).mean(numeric_only=True)
        print(f"\n{name}, {len(seeds)} seeds")
        print(seeds[[*SHOWN, *BANDS, *BANDS.values()]].agg(["mean", "std"]).T.round(4))
        if name in ACCURACY:
            key, most = ACCURACY[name]
            targets.check(f"{name}: {key}", mean[key], high=most)
        error = 2 * math.sqrt(0.9 * 0.1 / mean.n_distinct)  # of the horizons that do not overlap
        for key in BANDS:
            targets.check(
                f"{name}: {key}", mean[key], min(0.87, 0.9 - error), max(0.94, 0.9 + error)
            )
        for key, most in ("independent", 0.85), ("gaussian", 0.95):
            ratio = mean.total_crps / mean[f"{key}_total_crps"]
            targets.check(f"{name}: CRPS of the total, over {key}", ratio, high=most)


def results(run: Path, runs: Path) -> dict[str, Any]:
    config = yaml.safe_load((run / "config.yaml").read_text())
    name, seed = config["data"]["kind"], config["seed"]
    keys = f"data={name}", f"seed={seed}", f"model.prior.from={run}", "denoiser.depth=0"
    (folder := runs.with_name(f"{runs.name}-gaussian")).mkdir(exist_ok=True)
    gaussian = kept(folder / f"{name}-{seed}", *keys, "sampler.steps=1").metrics
    own = [run / "metrics.json", run / "calibration/cp-band-0.1/metrics.json"]
    found = {key: value for path in own for key, value in json.loads(path.read_text()).items()}
    return (
        found | {f"gaussian_{key}": gaussian[key] for key in ("wql", "total_crps")} | {"data": name}
    )


def cost(targets: Targets) -> None:
    torch.set_num_threads(1)
    frame = pd.read_csv(data_folders(None)[0] / "series/m4_hourly.csv.gz")
    with trained("data=m4_hourly", "trainer.threads=1") as run:
        targets.check("the whole command, CPU-minutes", run.cpu_seconds / 60, high=10)
        forecaster, start = cardcp.load(run.folder), time.process_time()
        forecaster.sample(frame, 200)
        targets.check("200 paths of 414 series, CPU-seconds", time.process_time() - start, high=20)
    memory(targets, frame)


def memory(targets: Targets, frame: pd.DataFrame) -> None:
    short, peaks = ["model.prior.epochs=1", "model.diffusion.epochs=1", "n_samples=20"], []
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            copies = [frame.assign(unique_id=frame.unique_id + f"-{i}") for i in range(times)]
            pd.concat(copies).to_parquet(path := Path(folder, "series.parquet"))
            with trained("data=m4_hourly", f"data.path={path}", *short) as run:
                print(f"{times * len(frame):,} values: {run.cost}")
                peaks.append(run.cost.gigabytes * 2**30)
    # A window of 192 + 48 values would take 960 bytes, in single precision.
    targets.check(
        "bytes for each further value", (peaks[1] - peaks[0]) / (9 * len(frame)), high=480
    )


if __name__ == "__main__":
    main()
