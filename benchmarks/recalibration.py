"""`recalibration=neighbours` against the temperature: LAC's sizes, with 3,000 calibration rows.

`python -m benchmarks.recalibration [splits] [case ...]`. The case `cost` compares time and memory
with NCP's. FashionMNIST's IDX files are read from Debian's package `dataset-fashion-mnist`.
"""

import gzip
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Targets
from cardcp import CardcpWarning, ConformalClassifier
from cardcp.conformal.regions import LabelSets
from cardcp.data.download import data_folders
from cardcp.metrics import coverage
from cardcp.prediction import ClassPrediction

ROWS = 3000
FASHION = Path("/usr/share/datasets/fashion-mnist")
CASES = {  # alpha, and the largest ratio of sizes allowed
    "cifar100_repvgg_a2": (0.1, 0.95),
    "cifar100_resnet20": (0.1, 1.01),
    "cifar10_repvgg_a2": (0.02, 1.01),
    "cifar10_resnet20": (0.04, 1.01),
    "fashion_mnist_cnn": (0.04, 1.01),
    "noisy": (0.1, 0.85),
    "shifted": (0.1, 0.85),
    "long_tailed_100": (0.1, 0.75),
    "long_tailed_1000": (0.1, 0.75),
}


def fashion(part: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


def outputs(case: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return logits, labels and any features: of a file, or of a small network trained here."""
    if case.startswith(("cifar", "fashion")):
        with np.load(data_folders(None)[0] / "logits" / f"{case}.npz") as file:
            features = torch.tensor(file["features"]).float() if "features" in file else None
            return torch.tensor(file["logits"]), torch.tensor(file["labels"]).long(), features
    torch.manual_seed(0)
    (x, y), (images, labels) = fashion("train"), fashion("t10k")
    if case.startswith("long_tailed"):  # the last class is this many times rarer than the first
        kept = torch.rand(len(y)) < int(case.rpartition("_")[2]) ** (-y / 9)
        x, y = x[kept], y[kept]
    elif case == "noisy":
        images = (images + 0.4 * torch.randn_like(images)).clamp(0, 1)
    else:
        images = images.view(-1, 28, 28).roll(2, 2).flatten(1)
    network = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(network.parameters(), 2e-3)
    for rows in torch.randint(len(y), (1000, 128)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
        optimiser.step()
    return network(images).detach(), labels, None


def measure(case: str, splits: int) -> Any:
    """Return the mean size, coverage and worst-slab coverage of the temperature and neighbours."""
    (logits, labels, features), alpha = outputs(case), CASES[case][0]
    everyone, results = ClassPrediction(logits, labels, features=features), []
    for split in range(splits):
        order = torch.from_numpy(np.random.default_rng(split).permutation(len(labels)))
        known, test, y = everyone[order[:ROWS]], everyone[order[ROWS:]], labels[order[ROWS:]]
        for way in ("temperature", "neighbours"):
            sets = ConformalClassifier("cp", "lac", alpha, random_state=split, recalibration=way)
            sets.calibrate(known.logits, labels[order[:ROWS]], known.features)
            region = LabelSets(torch.from_numpy(sets.predict_set(test.logits, test.features)))
            rows = {key: value.numpy() for key, value in coverage.by_row(test, region, y).items()}
            slab = coverage.worst_slab(rows["projections"], rows["covered"])
            results.append((rows["size"].mean(), rows["covered"].mean(), slab))
    return np.array(results).reshape(splits, 2, 3).mean(0)


def cost(settings: dict[str, Any]) -> tuple[float, float]:
    """Return the CPU seconds and peak GB to calibrate on 25,000 x 1,000, and predict as many."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    labels, logits = torch.randint(1000, (50_000,)), torch.randn(50_000, 1000)
    logits[torch.arange(50_000), labels] += 4
    logits.mul_(2).add_(2 * torch.randn(1000))  # biased, so that it does not give way
    start = time.process_time()
    sets = ConformalClassifier(classes=range(1000), **settings)
    sets.calibrate(logits[:25_000], labels[:25_000]).predict_set(logits[25_000:])
    assert sets.fitted_["score"]["recalibration"] == settings.get("recalibration")
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(splits: int, cases: list[str]) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", CardcpWarning)
    targets = Targets()
    for case in cases:
        if case == "cost":
            ways = [{"method": "ncp", "k": 100}, {"recalibration": "neighbours"}]
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                ncp, ours = pool.map(cost, ways)
            print("CPU seconds and GB: NCP", np.round(ncp, 2), "neighbours", np.round(ours, 2))
            targets.check("time over NCP's", ours[0] / ncp[0], high=2)
            targets.check("memory over NCP's", ours[1] / ncp[1], high=2)
            continue
        plain, ours = measure(case, splits)
        print(f"{case}: size, coverage, worst slab", plain.round(4), "to", ours.round(4))
        targets.check("size over LAC's", ours[0] / plain[0], high=CASES[case][1])
        targets.check("worst slab less LAC's", ours[2] - plain[2], low=0)
        sys.stdout.flush()
    targets.finish()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50, sys.argv[2:] or [*CASES, "cost"])
