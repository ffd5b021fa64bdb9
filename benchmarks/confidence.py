"""The CARD paper's PIW and t-test tables: on FashionMNIST, and on tables of 2 to 100 classes.

    python -m benchmarks.confidence images [keys for train.py]
    python -m benchmarks.confidence tables

`images` shares its default run with `benchmarks.images`, and trains the diffusion of
`experiment=card_images` on that run's f_φ. Both stay in `runs/benchmarks`. Remove them there to
measure again. `tables` reads `logits/cifar100_resnet20.npz` under `$CARDCP_DATA`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits

from benchmarks.harness import Targets, command, kept, trained
from cardcp.cli.terminal import console, show_table
from cardcp.data.download import data_folders
from cardcp.report.confidence_tables import confidence_tables

RUNS = Path("runs/benchmarks")


def images(targets: Targets, *keys: str) -> None:
    keys = ("data=fashion_mnist", *keys)
    default = kept(RUNS / "fashion_mnist", *keys)
    shared = f"model.prior.from={default.folder}", f"runs={RUNS}"
    learned = kept(RUNS / "card_images", "experiment=card_images", *keys, *shared)
    for name, run in {"model=card": default, "card_images": learned}.items():
        metrics = run.metrics
        print(f"\n{name}: {run.cost}")
        _show(name, metrics, "fashion_mnist")
        ratio = metrics["piw_incorrect"] / metrics["piw_correct"]
        targets.check("accuracy", metrics["accuracy"], 0.94)
        targets.check("accuracy by PIW", metrics["accuracy_by_piw"], 0.894)
        targets.check("PIW when wrong over when right", ratio, 4.8)
        targets.check("accuracy where unsure", metrics["accuracy_not_rejected"], high=0.6)
    targets.check("minutes of the learned diffusion", learned.cost.seconds / 60, high=5)

    command("evaluate", f"run={learned.folder}", "sampler=ancestral", "sampler.steps=10")
    (plain,) = learned.folder.glob("evaluation/ancestral*/metrics.json")
    _show("without the blur", json.loads(plain.read_text()))


def tables(targets: Targets) -> None:
    stored = np.load(data_folders(None)[0] / "logits/cifar100_resnet20.npz")
    found = {
        "breast cancer": load_breast_cancer(return_X_y=True),
        "digits": load_digits(return_X_y=True),
        "CIFAR-100 logits": (stored["logits"], stored["labels"]),
    }
    for name, (x, y) in found.items():
        with tempfile.TemporaryDirectory() as folder:
            pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(f"{folder}/rows.csv", index=False)
            keys = f"data.path={folder}/rows.csv", "data.target=y", "data.task=classification"
            with trained("data=table", *keys, "data.test=0.3") as run:
                metrics = run.metrics
        _show(name, {key: value for key, value in metrics.items() if "class_" not in key})
        gap = metrics["accuracy"] - metrics["accuracy_by_piw"]
        targets.check("accuracy less that by PIW", gap, high=0.05)
        for key in ("auroc_piw", "auroc_t_test"):
            targets.check(f"auroc less {key}", metrics["auroc"] - metrics[key], high=0.02)


def _show(name: str, metrics: dict[str, Any], data: str = "") -> None:
    for table in confidence_tables([metrics], "CARD", data, f"{name}: "):
        show_table(console(width=120), table)


if __name__ == "__main__":
    verdicts, (which, *more) = Targets(), sys.argv[1:] or ["images"]
    {"images": images, "tables": tables}[which](verdicts, *more)
    verdicts.finish()
