"""Interval lengths at 90%: NCP against CP around the NCP paper's MLP, and CARD's own regions.

    python -m benchmarks.intervals [ncp] [card] [data sets ...]

Runs are kept in runs/benchmarks, so it resumes, and several can share the work. FACEBOOK_1 may name
a file to use for that data set.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.harness import ROOT, Cost, Finished, Targets
from cardcp.report.sweep.means import calibration_means
from cardcp.runs.sweep_results import sweep_results

RUNS = Path("runs/benchmarks")
MLP_SPLITS, CARD_SPLITS = 10, 3
# The most that NCP's and CARD's lengths may be, as shares of CP's. Concrete is too small for NCP.
LIMITS = {
    "concrete": (math.inf, 0.8),
    "gas_turbine": (1.05, 0.8),
    "protein": (0.9, 0.7),
    "facebook_1": (0.9, 0.4),
    "blog": (0.8, 0.4),
}
COUNTS = {"facebook_1": 12, "blog": 18}  # with the greatest length of the default intervals


def sweep(data: str, part: str, *arguments: str) -> dict[str, Any]:
    path = os.environ.get("FACEBOOK_1") if data == "facebook_1" else None
    command = [sys.executable, str(ROOT / "train.py"), "-m", f"data={data}", f"runs={RUNS / part}"]
    command += [*arguments, *([f"data.path={path}"] if path else [])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    means = calibration_means(sweep_results(RUNS / part / data).calibrations)
    lines: dict[Any, Any] = {line.calibration: line for line in means.itertuples()}
    for line in lines.values():
        span = f" (span {line.span:.2f})" if line.span > 0 else ""
        print(
            f"{data} {line.model} {line.calibration}: length {line.size:.2f}{span}, coverage "
            f"{line.coverage:.3f}, worst slab {line.worst_slab_coverage:.3f}, worst decile "
            f"{line.worst_decile_coverage:.3f}, fell back {line.fell_back} of {line.runs}"
        )
    return lines


def print_deciles(data: str, calibration: str) -> None:
    paths = (RUNS / "card" / data).glob(f"*/calibration/{calibration}-0.1/metrics.json")
    runs = [json.loads(path.read_text()) for path in paths]
    keys = [f"coverage_decile_{i}" for i in range(1, 11)]  # equal predictions can empty a decile
    deciles = [fmean([run[key] for run in runs if key in run] or [math.nan]) for key in keys]
    print(f"  {calibration} by decile:", *(f"{share:.2f}" for share in deciles))


def best_constant_length(data: str) -> float:
    """The shortest interval that holds 90% of the training targets."""
    rows = Finished(min((RUNS / "card" / data).iterdir()), Cost(0, 0, 0)).load()[1].train_rows
    y = np.sort(rows.y[:, 0].numpy())
    inside = math.ceil(0.9 * len(y)) - 1
    return float((y[inside:] - y[: len(y) - inside]).min())


def main(words: list[str]) -> None:
    parts = [word for word in words if word in ("ncp", "card")] or ["ncp", "card"]
    targets = Targets()
    for data in [word for word in words if word not in parts] or LIMITS:
        splits = [f"data.split=range({MLP_SPLITS})"]
        splits += [f"data.splits={MLP_SPLITS}"] * (data == "protein")  # the CARD paper stops at 5
        mlp = sweep(data, "ncp", "experiment=ncp_regression", *splits)
        baseline = mlp["cp-residual"].size or math.nan
        if "ncp" in parts:
            ratio = (mlp["ncp-residual"].size or math.nan) / baseline
            targets.check("NCP over CP", ratio, high=LIMITS[data][0])
        if "card" in parts:
            split = ("data.test=0.2", "data.calibration=0.25", f"data.split=range({CARD_SPLITS})")
            card = sweep(data, "card", *split, "score=density,quantile")
            density, default = card["cp-density"], card["cp-quantile"]
            print_deciles(data, "cp-density")
            print_deciles(data, "cp-quantile")
            length = (density.span if data in COUNTS else density.size) or math.nan
            targets.check("CARD's density over CP", length / baseline, high=LIMITS[data][1])
            if data in COUNTS:
                targets.check("default length", default.size or math.nan, high=COUNTS[data])
                worst = default.worst_decile_coverage or math.nan
                targets.check("its worst decile", worst, low=0.85)
                constant = best_constant_length(data)
                targets.check(
                    f"over the constant interval ({constant:g})", length / constant, high=0.75
                )
        sys.stdout.flush()
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1:])
