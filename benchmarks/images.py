"""FashionMNIST or CIFAR-10: accuracy, time, CARD against its f_φ, and the NCP paper's row.

    python -m benchmarks.images fashion_mnist [keys for train.py]
    python -m benchmarks.images cifar10

The run stays in `runs/benchmarks`. Remove it there to measure again.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Finished, Targets, kept
from cardcp import CardcpWarning, ConformalClassifier, Predictor

PROTOCOLS = {  # further keys, the accuracy to reach, and the minutes allowed
    "fashion_mnist": ([], 0.925, 15),
    "cifar10": (["backbone=timm"], 0.91, 60),
}
METHODS = [("naive", "aps"), *((m, s) for m in ("cp", "ncp") for s in ("aps", "raps", "lac"))]
ALPHA, SPLITS = 0.04, 10


def main() -> None:
    warnings.simplefilter("ignore", CardcpWarning)  # the table says how often NCP fell back
    name, *more = sys.argv[1:] or ["fashion_mnist"]
    keys, accuracy, minutes = PROTOCOLS[name]
    run, targets = kept(Path("runs/benchmarks", name), f"data={name}", *keys, *more), Targets()
    metrics = run.metrics
    print(run.cost)
    for key in ("accuracy", "nll", "ece", "auroc"):
        print(f"{key:<9} f_φ {metrics[f'prior_{key}']:.4f}  CARD {metrics[key]:.4f}")
    sizes = _set_sizes(run)

    targets.check("minutes", run.cost.seconds / 60, high=minutes)
    targets.check("accuracy", metrics["accuracy"], accuracy)
    targets.check("accuracy over f_φ's", metrics["accuracy"] - metrics["prior_accuracy"], -0.001)
    targets.check("AUROC over f_φ's", metrics["auroc"] - metrics["prior_auroc"], 0)
    for key in ("nll", "ece"):
        targets.check(f"{key} over f_φ's", metrics[key] - metrics[f"prior_{key}"], high=0)
    ours, priors = (sizes[model, "cp", "raps"] for model in ("CARD", "f_φ"))
    targets.check("RAPS set size over f_φ's", ours - priors, high=0)
    targets.finish()


def _set_sizes(run: Finished) -> dict[tuple[str, str, str], float]:
    """Part the calibration and test images anew several times, in the run's proportions."""
    model, data = run.load()
    data.cache_folders, predictor = (run.folder / "cache",), Predictor(model)
    parts: list[Any] = []
    for part in ("calibration", "test"):
        parts += [each for _, each in predictor.predictions(model.batches(data, part, 256))]
    y = torch.cat([data.calibration_rows.y, data.test_rows.y]).numpy()
    features, sizes = torch.cat([part.features for part in parts]), {}
    for label, field in (("f_φ", "prior_logits"), ("CARD", "logits")):
        logits = torch.cat([getattr(part, field) for part in parts])
        for method, score in METHODS:
            results = []
            for split in range(SPLITS):
                order = np.random.default_rng(split).permutation(len(y))
                a, b = np.split(order, [len(data.calibration_rows.y)])
                sets = ConformalClassifier(method, score, ALPHA, random_state=split)
                members = sets.calibrate(logits[a], y[a], features[a]).predict_set(
                    logits[b], features[b]
                )
                covered = members[np.arange(len(b)), y[b]].mean()
                results.append((members.sum(1).mean(), covered, bool(sets.fitted_["fell_back"])))
            size, coverage, fell_back = np.mean(results, 0)
            sizes[label, method, score] = size
            print(f"{label:<4} {method}-{score}: size {size:.3f}, coverage {coverage:.4f}, "
                  f"fell back {fell_back:.0%}")  # fmt: skip
    return sizes


if __name__ == "__main__":
    main()
