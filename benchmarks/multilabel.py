"""Several labels a row: whole sets right on Mulan's splits, and risk control at alpha = 0.1.

Beside CARD stand f_φ alone, and a chain of logistic regressions whose penalty is chosen on held-out
training rows. `NAME:N` trains on N of a set's rows. `sparse` is generated, with about one of
25 labels a row. Risk control is tried on 500 random halvings of the test rows.
"""

import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_multilabel_classification
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Targets
from cardcp import CARDClassifier
from cardcp.conformal.risk import RiskControl, WorstLabel
from cardcp.data.download import data_folders
from cardcp.prediction import LabelPrediction

ALPHA, SPLITS = 0.1, 500
WANTED = {"yeast": 0.26, "scene": 0.73}
SETS = ("yeast", "scene", "enron", "yeast:150", "scene:100", "enron:200", "sparse")


def load(name: str) -> list[Any]:
    """Return the training rows' x and y, and the test rows'."""
    if name == "sparse":
        x, y = make_multilabel_classification(1600, 100, n_classes=25, n_labels=1, random_state=0)
        return [x[:600], y[:600], x[600:], y[600:]]
    (name, _, count), parts = name.partition(":"), []
    for part in ("train", "test"):
        frame = pd.read_csv(data_folders(None)[0] / "multi_label" / f"{name}-{part}.csv.gz")
        frame = frame.sample(int(count), random_state=0) if count and part == "train" else frame
        labels = frame.columns.str.startswith("label_")
        parts += [frame.loc[:, ~labels].to_numpy(float), frame.loc[:, labels].to_numpy()]
    return parts


def right(predicted: Any, y: Any) -> float:
    return float((predicted == y).all(1).mean())


def chain(x: Any, y: Any, new: Any) -> Any:
    """Only x is standardised. One-against-the-rest lets a label be constant."""
    scaler, held = StandardScaler().fit(x), np.arange(len(x)) % 4 == 0
    x, new = scaler.transform(x), scaler.transform(new)

    def fitted(c: float, rows: Any) -> Any:
        each = OneVsRestClassifier(LogisticRegression(C=c, tol=1e-3))
        return ClassifierChain(each).fit(x[rows], y[rows])

    c = max((0.01, 0.1, 1.0), key=lambda c: right(fitted(c, ~held).predict(x[held]), y[held]))
    return fitted(c, slice(None)).predict(new)


def risk_sets(p: Any, y: Any, known: Any) -> Any:
    """Return every row's set, calibrated on the `known` rows."""
    logits = torch.from_numpy(p).logit()
    prediction = LabelPrediction(logits, torch.arange(len(p)), logits > 0)
    method, known = RiskControl(WorstLabel(alpha=ALPHA)), torch.from_numpy(known)
    method.calibrate(prediction[known], torch.from_numpy(y)[known])
    return method.predict(prediction)


def mapie_sets(p: Any, y: Any, known: Any) -> Any:
    """MAPIE searches a grid of thresholds, which here has one just under each true label's p."""
    from mapie import risk_control

    grid = np.unique(np.r_[0, np.nextafter(p[known][y[known] == 1], 0)])
    controller = risk_control.MultiLabelClassificationController(
        lambda given: given, method="crc", target_level=1 - ALPHA, predict_params=grid
    )
    return controller.calibrate(p[known], y[known]).predict(p)[..., 0]


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    targets, random = Targets(), np.random.default_rng(0)
    for name in names:
        x, y, new, truth = load(name)
        start = time.process_time()
        model = CARDClassifier().fit(x, y)
        seconds, p = time.process_time() - start, model.predict_proba(new)
        ours, chained = right(model.predict(new), truth), right(chain(x, y, new), truth)
        risks, sizes = [], []
        for _ in range(SPLITS):
            known, rest = np.array_split(random.permutation(len(p)), 2)
            sets = risk_sets(p, truth, known)
            risks.append(sets.missed(torch.from_numpy(truth))[rest].mean().item())
            sizes.append(sets.size[rest].mean().item())
        print(
            f"{name}: whole set right {ours:.3f}, f_φ alone {right(p > 0.5, truth):.3f}, chain "
            f"{chained:.3f}; Hamming loss {((p > 0.5) != truth).mean():.4f}; risk sets of "
            f"{np.mean(sizes):.2f} labels; {model.validation_metrics_}"
        )
        targets.check(f"{name}, whole set right", ours, low=WANTED.get(name, chained + 1e-9))
        targets.check(f"{name}, CPU-seconds to fit", seconds, high=60)
        error = 3 * np.std(risks) / SPLITS**0.5
        targets.check(f"{name}, share of labels missed", np.mean(risks), high=ALPHA + error)
        known = truth.any(1).nonzero()[0][:300]  # MAPIE refuses a row with no label
        differ = risk_sets(p, truth, known).members.numpy() != mapie_sets(p, truth, known)
        targets.check(f"{name}, labels on which MAPIE differs", differ.sum(), high=0)
        sys.stdout.flush()
    targets.finish()


if __name__ == "__main__":
    main(sys.argv[1:] or list(SETS))
