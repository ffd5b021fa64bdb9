"""Wrong inputs in tables, and digits shown to a model of clothes. The diamonds need `make peers`.

    python -m benchmarks.novelty [tables ...]
    python -m benchmarks.novelty images RUN FOLDER   # a FashionMNIST run, and its data's folder

Each fault is put into each of the two inputs most correlated with y, in every test row. Rows that
it leaves within the training range are not counted.
"""

import gzip
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch.nn.functional import interpolate, pad

from benchmarks.far_rows import TABLES, leading_inputs, table
from benchmarks.harness import Targets
from cardcp import CARDRegressor, load

MOST_ROWS, SPLITS = 3000, 3
FAULTS = {  # the new value is the old one times the first number, plus the second
    "-999": (0, -999),
    "9999": (0, 9999),
    "0": (0, 0),
    "× 10": (10, 0),
    "/ 10": (0.1, 0),
    "flipped": (-1, 0),
}


def wrong_rows(name: str, split: int) -> tuple[pd.DataFrame, float]:
    """Return what became of each wrong row, and the share of ordinary rows that were flagged."""
    x, y = table(name)
    rows = np.random.default_rng(split).permutation(len(y))[:MOST_ROWS]
    train, known, test = np.split(rows, [3 * len(rows) // 5, 4 * len(rows) // 5])
    model = CARDRegressor(device="cpu").fit(x.iloc[train], y[train])
    model.calibrate(x.iloc[known], y[known])
    typical, found = np.median(np.diff(model.predict_interval(x.iloc[test]))), []
    for column in leading_inputs(x.iloc[train], y[train])[:2]:
        for fault, (factor, shift) in FAULTS.items():
            wrong = x.iloc[test].assign(**{column: x[column] * factor + shift})
            wrong = wrong[~wrong[column].between(*x[column].iloc[train].agg(["min", "max"]))]
            if len(wrong):
                own = model.novelty(wrong).assign(table=name, fault=fault)
                own["flagged"] = (own["p_value"] <= 0.05) & (own["column"] == column)
                found.append(own.assign(length=np.diff(model.predict_interval(wrong)) / typical))
    return pd.concat(found), (model.novelty(x.iloc[test])["p_value"] <= 0.05).mean()


def tables(names: list[str], targets: Targets) -> None:
    frames, alarms = zip(*(wrong_rows(n, k) for n in names for k in range(SPLITS)), strict=True)
    rows = pd.concat(frames).assign(narrower=lambda frame: frame["length"] < 1)
    for by in ("table", "fault"):
        kept: Any = {"flagged": "mean", "narrower": "mean", "length": ["min", "median"]}
        print(rows.groupby(by).agg(kept).round(3))
    targets.check("the least length, over a typical row's", rows["length"].min(), 1)
    targets.check("flagged, with the column", rows.groupby("table")["flagged"].mean().min(), 0.95)
    targets.check("ordinary rows flagged", float(np.mean(alarms)), 0.04, 0.06)


def images(run: str, folder: str, targets: Targets) -> None:
    """The digits are scikit-learn's, of 8 × 8 pixels, enlarged to fill the image or as MNIST's."""
    content = gzip.decompress(Path(folder, "t10k-images-idx3-ubyte.gz").read_bytes())
    clothes = torch.tensor(np.frombuffer(content, np.uint8, offset=16)).view(-1, 1, 28, 28)
    small, model = torch.tensor(load_digits().images[:, None] * 255 / 16), load(run)

    def scores(pixels: torch.Tensor) -> Any:
        return np.c_[model.novelty(pixels)["p_value"], model.predict_proba(pixels).max(1)]

    usual = scores(clothes)
    targets.check("clothes flagged", (usual[:, 0] <= 0.05).mean(), 0.04, 0.06)
    for side in (28, 20):
        odd = scores(pad(interpolate(small, side, mode="bilinear"), [14 - side // 2] * 4).byte())
        is_usual = np.arange(len(usual) + len(odd)) < len(usual)
        ours, top = (roc_auc_score(is_usual, each) for each in np.r_[usual, odd].T)
        targets.check(f"AUROC for digits of {side} pixels, above the top probability's", ours, top)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    results = Targets()
    if sys.argv[1:2] == ["images"]:
        images(sys.argv[2], sys.argv[3], results)
    else:
        tables(sys.argv[1:] or [*TABLES, "diamonds"], results)
    results.finish()
