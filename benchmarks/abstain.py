"""`method=abstain` beside MAPIE's Learn then Test, on CIFAR-100 logits. It needs `make peers`.

Each of 200 calibrations takes 2,000 rows, drawn with replacement, and is measured on all 10,000.
Those are then the population, so a calibration either keeps its promise or does not. Name other
files under `logits/` as arguments.
"""

import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from mapie.risk_control import BinaryClassificationController
from scipy.special import softmax
from scipy.stats import binom

from benchmarks.harness import Targets
from cardcp import ConformalClassifier
from cardcp.data.download import data_folders

ALPHAS, DELTA, REPEATS, ROWS = (0.02, 0.05, 0.1, 0.2), 0.1, 200, 2000


def mapie(top: Any, right: Any, rows: Any, alpha: float, fwer: Any) -> Any:
    """It controls the precision of "the top class is right", at thresholds 0, 0.01, …, 0.99."""
    controller = BinaryClassificationController(
        lambda p: np.c_[1 - p, p], "precision", 1 - alpha, 1 - DELTA, fwer_method=fwer
    ).calibrate(top[rows], right[rows].astype(int))
    return top >= min(controller.valid_predict_params, default=np.inf)


def measured(logits: Any, labels: Any, alpha: float) -> pd.DataFrame:
    top, right, found = softmax(logits, 1).max(1), logits.argmax(1) == labels, []
    for seed in range(REPEATS):
        rows = np.random.default_rng(seed).choice(len(labels), ROWS)
        ours = ConformalClassifier("abstain", alpha=alpha, delta=DELTA, random_state=seed)
        answers = {"ours": ours.calibrate(logits[rows], labels[rows]).accepts(logits)}
        for fwer in ("bonferroni_holm", "fixed_sequence"):
            answers[f"MAPIE, {fwer}"] = mapie(top, right, rows, alpha, fwer)
        found += [
            {
                "method": name,
                "answered": own.mean(),
                "failed": (~right[own]).sum() > alpha * own.sum(),
            }
            for name, own in answers.items()
        ]
    return pd.DataFrame(found).groupby("method").mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    targets, most = Targets(), binom(REPEATS, DELTA).ppf(0.975) / REPEATS
    for name in sys.argv[1:] or ["cifar100_resnet20", "cifar100_repvgg_a2"]:
        stored = np.load(data_folders(None)[0] / "logits" / f"{name}.npz")
        for alpha in ALPHAS:
            means = measured(stored["logits"].astype(np.float32), stored["labels"], alpha)
            print(f"{name}, alpha={alpha}\n{means.round(3)}")
            answered = means["answered"]
            targets.check("calibrations that failed", means["failed"]["ours"], high=most)
            targets.check("answered", answered["ours"], answered["MAPIE, bonferroni_holm"])
    targets.finish()
