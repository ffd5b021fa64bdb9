"""Novel rows, their warning and `check=true`: by chance, and on the gas turbine's later years.

False alarms are counted over random splits of the turbine's rows into calibration rows and a
batch, around a linear model of NOx. The real stream goes through the commands.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LinearRegression

from benchmarks.harness import ROOT, Targets, trained
from cardcp import CARDRegressor
from cardcp.conformal.base import Method
from cardcp.conformal.chance import effective_size, too_low
from cardcp.conformal.methods import SplitCP
from cardcp.conformal.number_scores import Residual
from cardcp.conformal.online import Online
from cardcp.data.download import data_folders
from cardcp.prediction import NumberPrediction, Segments
from cardcp.runs.novelty import Novelty
from cardcp.runs.watch import Watch

SIZES = [(n, m) for n in (50, 1000) for m in (10, 100, 5000)]
REPEATS = 1000


def false_alarms(rows: pd.DataFrame, n: int, m: int) -> dict[str, float]:
    """Return the share of batches of m rows that raise each alarm, after n calibration rows."""
    x, y = torch.tensor(rows.drop(columns="NOX").to_numpy()), torch.tensor(rows[["NOX"]].to_numpy())
    mean = torch.tensor(LinearRegression().fit(x[:3000], y[:3000]).predict(x))
    plain = NumberPrediction(mean, torch.arange(len(x)))
    warm = Segments(np.digitize(rows["AT"], [10, 25]).astype(str))
    segmented, random = NumberPrediction(mean, plain.keys, segments=warm), np.random.default_rng(0)
    card = (
        CARDRegressor(prior_epochs=2, diffusion_epochs=1).fit(x[:3000], y[:3000]).predictor_.model
    )
    assert card.extent
    novelty, found = Novelty.of_training(card.extent, card.preprocessing), []
    for _ in range(REPEATS):
        order = torch.tensor(3000 + random.choice(len(x) - 3000, n + m + 300, replace=False))
        old, new, between = order.split([n, m, 300])
        watch = Watch(novelty.scoring(x[old]))
        novel = watch.add(watch.novelty(x[new]))
        with warnings.catch_warnings(record=True, action="always") as said:
            watch.finish()
        fired = {"novel rows": (novel.p_value <= 0.05).double().mean().item(), "warning": len(said)}
        for name, kind, given in (
            ("check", SplitCP, plain),
            ("check, segments", SplitCP, segmented),
            ("check, online", Online, plain),
        ):
            method: Method = kind(Residual(alpha=0.1))
            method.calibrate(given[old], y[old])
            if kind is Online:
                for batch in between.chunk(2):
                    method.update(given[batch], y[batch])
            coverage = method.predict(given[new]).covers(y[new]).double().mean().item()
            metrics = {"method": name, "alpha": 0.1, "n_level": n, "n_test": m}
            metrics["n_effective"] = effective_size(method, given[new].segments)
            fired[name] = too_low(metrics | {"coverage": coverage})
        found.append(fired)
    return dict(pd.DataFrame(found).mean())


def run(name: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
    line = [sys.executable, str(ROOT / f"{name}.py"), *arguments]
    return subprocess.run(line, capture_output=True, encoding="utf-8", check=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    targets, years = Targets(), sorted((data_folders(None)[0] / "gas_turbine").glob("gt_*.csv"))
    rows = pd.concat(map(pd.read_csv, years)).drop(columns="CO").sample(frac=1, random_state=0)
    shares = pd.DataFrame({size: false_alarms(rows, *size) for size in SIZES}).T
    print(shares.rename_axis(["calibration", "batch"]))
    targets.check("rows with p ≤ 0.05", shares.pop("novel rows").loc[1000].mean(), 0.045, 0.055)
    for alarm, share in shares.max().items():
        targets.check(f"false alarms, {alarm}", share, high=0.01)

    table = "data=table", f"data.path={years[0]}", "data.target=NOX", "data.ignore=CO"
    with (
        trained(*table, "model=prior", "model.prior.epochs=10") as done,
        tempfile.TemporaryDirectory() as scratch,
    ):
        later = f"run={done.folder}", f"input={years[-1]}"
        predicted = run("predict", *later, f"output={Path(scratch, 'predictions.csv')}")
        checked = run("evaluate", *later, "check=true")
        print(predicted.stderr, checked.stdout)
        (path,) = done.folder.glob("evaluation/*/calibration/*/metrics.json")
        targets.check("frozen CP in 2015", pd.read_json(path, typ="series")["coverage"], high=0.8)
    targets.check("predict warns", "unlike the calibration rows" in predicted.stderr, low=1)
    targets.check("evaluate exits with", checked.returncode, 3, 3)
    targets.finish()
