"""A default model, saved, holds no training row's inputs or target."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from cardcp import CARDClassifier, CARDRegressor, load

QUICK = {"prior_epochs": 10, "diffusion_epochs": 3}
random = np.random.default_rng(0)
X = random.normal(50, 10, size=(601, 3))
NOISE = random.normal(size=(601, 3))
ROUGH = np.sign(np.sin(X[:, 0])) + 0.1 * NOISE[:, 0]  # which the networks alone do not learn
CASES = {
    "one target": (CARDRegressor, 7 + ROUGH),
    "a skewed target": (CARDRegressor, np.exp(X[:, 0] / 10 + NOISE[:, 0])),
    "several targets": (CARDRegressor, X[:, :2] + NOISE[:, :2]),
    "several labels": (CARDClassifier, (X + 5 * NOISE > 50).astype(int)),
}


def rows_found(folder):
    """Count the training rows that some stored matrix has, as they are or standardised."""
    forms, found = (X, (X - X.mean(0)) / X.std(0)), 0
    for path in folder.rglob("*.safetensors"):
        for stored in load_file(path).values():
            if stored.ndim == 2 and 0 < len(stored) < 5000 and stored.shape[1] >= 3:
                for form in forms:
                    found += (np.abs(stored[:, None, :3] - form).max(2) < 1e-3).any(0).sum()
    return found


@pytest.mark.parametrize("case", CASES)
def test_no_row_is_saved(case, tmp_path):
    cls, y = CASES[case]
    cls(**QUICK).fit(X, y).save(tmp_path / "saved")
    assert rows_found(tmp_path / "saved") == 0
    text = "".join(path.read_text() for path in (tmp_path / "saved").rglob("*.json"))
    numbers = [*map(float, re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", text))]
    for stored in load_file(tmp_path / "saved/model/weights.safetensors").values():
        numbers += stored.ravel().tolist() if stored.size < 9 else []
    own = np.r_[X.ravel(), y.ravel() if cls is CARDRegressor else []]
    assert not np.isclose(np.array(numbers)[:, None], own, rtol=1e-8, atol=0).any()


def test_the_kriging_is_a_choice_and_holds_the_rows(tmp_path):
    model = CARDRegressor(**QUICK, settings={"model.prior.neighbours": 32}).fit(X, ROUGH)
    model.save(tmp_path / "saved")
    assert rows_found(tmp_path / "saved") == len(X)
    assert np.array_equal(load(tmp_path / "saved").predict(X[:9]), model.predict(X[:9]))


@pytest.mark.parametrize("weights", [None, 1 + np.arange(500) % 3], ids=["plain", "weighted"])
def test_tilings_restore_detail_that_the_networks_miss(weights, tmp_path):
    errors = {}
    for tiles in (False, None):
        model = CARDRegressor(model="prior", prior_epochs=10, settings={"model.prior.tiles": tiles})
        model.fit(X[:500], ROUGH[:500], weights).save(tmp_path / "saved")
        errors[tiles] = np.std(load(tmp_path / "saved").predict(X[500:]) - ROUGH[500:])
    assert errors[None] < 0.7 * errors[False]
    assert model.validation_metrics_["validation_rmse"] == pytest.approx(errors[None], rel=0.3)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_several_labels_train_in_16_bits(precision):
    y = CASES["several labels"][1]
    model = CARDClassifier(prior_epochs=10, diffusion_epochs=20, trainer={"precision": precision})
    assert (model.fit(X[:500], y[:500]).predict(X[500:]) == y[500:]).mean() > 0.75
    assert model.validation_metrics_["validation_nll"] < 1.3
