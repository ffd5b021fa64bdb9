"""CPU seconds to calibrate on 25,000 rows and predict 25,000, on one thread.

    make peers && .venv-peers/bin/python -m benchmarks.speed [sets] [ncp]

`sets` times APS and RAPS on 1,000 classes beside the peers. `ncp` times NCP on 2,048 features
beside the bare matrix products of its distances, and reads its peak memory from Linux.
"""

import importlib
import importlib.util
import math
import re
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.harness import Targets
from cardcp import ConformalClassifier
from cardcp.conformal.ncp import MOST_REFERENCE_ROWS

ROWS, CLASSES, FEATURES, ALPHA = 25_000, 1000, 2048, 0.1
CREPES_ROWS = 250  # all would take it many minutes, so its time is a lower bound
RAPS: dict[str, Any] = {"penalty": 0.01, "k_reg": 5}


def outputs() -> tuple[Tensor, Tensor]:
    """Logits with a long tail, right about three times in four, and labels drawn from them."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2 * ROWS, CLASSES, generator=generator)
    logits[:, 0] += 11 + 2 * torch.randn(2 * ROWS, generator=generator)
    logits = logits.gather(1, torch.rand(logits.shape, generator=generator).argsort(1))
    return logits, logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def ours(logits: Tensor, labels: Tensor, score: str, **settings: Any) -> Any:
    sets = ConformalClassifier("cp", score, ALPHA, "allow", **settings)
    return sets.calibrate(logits[:ROWS], labels[:ROWS]).predict_set(logits[ROWS:])


def torchcp(logits: Tensor, labels: Tensor, score: str) -> Any:
    scores = importlib.import_module("torchcp.classification.score")
    function = scores.APS() if score == "aps" else scores.RAPS(penalty=0.01, kreg=5)
    predictor = importlib.import_module("torchcp.classification.predictor.split").SplitPredictor
    sets = predictor(function, alpha=ALPHA)
    sets.calculate_threshold(logits[:ROWS], labels[:ROWS], ALPHA)
    return sets.predict_with_logits(logits[ROWS:])


class Softmax(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted classifier whose input is its own logits."""

    def __init__(self) -> None:
        self.classes_, self.fitted_ = np.arange(CLASSES), True

    def fit(self, x: Any, y: Any) -> "Softmax":
        return self

    def predict_proba(self, x: Any) -> Any:
        return torch.from_numpy(x).double().softmax(1).numpy()

    def predict(self, x: Any) -> Any:
        return x.argmax(1)


def mapie(logits: Tensor, labels: Tensor, score: str) -> Any:
    classifier = importlib.import_module("mapie.classification").SplitConformalClassifier
    sets = classifier(Softmax(), 1 - ALPHA, score, random_state=0)
    sets.conformalize(logits[:ROWS].numpy(), labels[:ROWS].numpy())
    options = {"include_last_label": "randomized"}
    return sets.predict_set(logits[ROWS:].numpy(), conformity_score_params=options)[1][..., 0]


def crepes(logits: Tensor, labels: Tensor, score: str) -> Any:
    """It has neither score, so it is handed them. It predicts only the first `CREPES_ROWS`."""
    p, order = logits[: ROWS + CREPES_ROWS].softmax(1).sort(1, descending=True)
    ranked = p.cumsum(1) - torch.rand(len(p), 1) * p
    if score == "raps":
        ranked += 0.01 * (torch.arange(1, CLASSES + 1) - 5).clamp(min=0)
    scores = ranked.scatter(1, order, ranked).numpy()
    sets = importlib.import_module("crepes").ConformalClassifier()
    sets.fit(scores[np.arange(ROWS), labels[:ROWS]])
    return sets.predict_set(scores[ROWS:], confidence=1 - ALPHA, smoothing=False)


def import_peers() -> None:
    """TorchCP's own imports need packages for graphs, text and images, so they are passed by."""
    for name in ("torchcp", "torchcp.classification", "torchcp.classification.predictor"):
        spec = importlib.util.find_spec(name)
        if spec is None:
            sys.exit("The peers are not installed here. Run make peers, and use .venv-peers.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
    for name in ("torchcp.classification.predictor.split", "mapie.classification", "crepes"):
        importlib.import_module(name)


def timed(name: str, work: Callable[[], Any], labels: Tensor) -> float:
    """Return the best of three times, or one if it is long."""
    best = math.inf
    for _ in range(3):
        start = time.process_time()
        sets = work()
        best = min(best, time.process_time() - start)
        if best > 8:
            break
    sets = np.asarray(sets)
    covered = sets[np.arange(len(sets)), labels[ROWS:][: len(sets)]].mean()
    print(
        f"{name:<20}{best:7.2f} s, size {sets.sum(1).mean():6.2f}, coverage {covered:.3f}",
        flush=True,
    )
    return best


def compare_sets(targets: Targets) -> None:
    import_peers()
    logits, labels = outputs()
    for score in ("aps", "raps"):
        given = partial(
            ours, logits, labels, score, temperature=1, **RAPS if score == "raps" else {}
        )
        seconds = timed(f"{score} cardcp", given, labels)
        timed(f"{score} cardcp, tuned", partial(ours, logits, labels, score), labels)
        peers = [
            timed(f"{score} {peer.__name__}", partial(peer, logits, labels, score), labels)
            for peer in (torchcp, mapie, crepes)
        ]
        targets.check(f"{score}: the fastest peer over cardcp", min(peers) / seconds, low=4)


def memory(field: str) -> float:
    """Return a figure of this process, in GB."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e9


def compare_ncp(targets: Targets) -> None:
    logits, labels = outputs()
    features = torch.randn(2 * ROWS, FEATURES, generator=torch.Generator().manual_seed(1))

    def ncp() -> Any:
        sets = ConformalClassifier("ncp", "raps", ALPHA, k=100, bandwidth=20)
        sets.calibrate(logits[:ROWS], labels[:ROWS], features[:ROWS])
        return sets.predict_set(logits[ROWS:], features[ROWS:])

    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    inputs = memory("VmRSS")
    seconds = timed("ncp", ncp, labels)
    targets.check("GB above the inputs", memory("VmHWM") - inputs, high=2)

    # All other rows are measured against the reference rows.
    start, reference = time.process_time(), features[:MOST_REFERENCE_ROWS]
    product = torch.empty(1250, len(reference))
    for rows in features[len(reference) :].split(1250):
        torch.mm(rows, reference.T, out=product)
    bare = time.process_time() - start
    print(f"bare products       {bare:7.2f} s")
    targets.check("NCP over its bare products", seconds / bare, high=2)


def main(parts: list[str]) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    targets = Targets()
    with threadpool_limits(1):
        for part in parts:
            {"ncp": compare_ncp, "sets": compare_sets}[part](targets)
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1:] or ["ncp", "sets"])
