"""Several labels a row, through the estimator and the commands."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_matrix
from torch.utils.data import TensorDataset

import cardcp
from cardcp import CARDClassifier, CardcpError

QUICK = {"prior_epochs": 15, "diffusion_epochs": 8}
NAMES = ["a", "b", "c", "d", "never"]


def table(n, seed):
    """x decides a. Exactly one of b, c and d is on, so f_φ alone never gets a set right."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, 2))
    y = np.c_[x[:, 0] > 0, np.eye(3)[random.choice(3, n, p=[0.4, 0.3, 0.3])], np.zeros(n)]
    return pd.DataFrame(x, columns=["u", "v"]), pd.DataFrame(y.astype(int), columns=NAMES)


@pytest.fixture(scope="module")
def model():
    return CARDClassifier(**QUICK).fit(*table(500, 0)).calibrate(*table(300, 1), method="risk")


def test_it_learns_which_labels_go_together(model):
    x, y = table(400, 2)
    assert model.classes_.tolist() == NAMES
    assert model.score(x, y) > 0.25 > 0.1 > ((model.predict_proba(x) > 0.5) == y).all(axis=1).mean()
    draws = model.sample(x[:20], 50)
    assert draws.shape == (20, 50, 5) and (draws[..., 1:4].sum(2) == 1).mean() > 0.95
    held = (model.predict_set(x) * y).sum(axis=1) / y.sum(axis=1)
    assert held.mean() == pytest.approx(0.9, abs=0.05)


def test_a_row_has_one_answer_in_any_batch_and_after_loading(model, tmp_path):
    model.save(tmp_path / "saved")
    loaded, x = cardcp.load(tmp_path / "saved"), table(70, 3)[0]
    for name in ("predict", "predict_proba", "predict_set", "sample"):
        np.testing.assert_array_equal(
            getattr(loaded, name)(x[66:67])[0], getattr(model, name)(x)[66]
        )


def test_labels_are_matched_by_name_and_checked(model):
    x, y = table(30, 4)
    assert (model.covers(x, y[NAMES[::-1]]) == model.covers(x, csr_matrix(y.to_numpy()))).all()
    for call in (model.covers, CARDClassifier().fit):
        with pytest.raises(CardcpError, match="holds 2"):
            call(x, 2 * y)


@pytest.mark.parametrize("keys", [{"denoiser": "mlp"}, {"model": "prior"}])
def test_other_parts_take_labels(keys):
    x, y = (each.to_numpy() for each in table(200, 0))
    model = CARDClassifier(prior_epochs=15, settings={"n_samples": 8}, **keys)
    model.set_params(diffusion_epochs=None if "model" in keys else 2).fit(x, y.astype(bool))
    assert (model.predict(x)[:, 0] == y[:, 0]).mean() > 0.85


def test_images_with_several_labels(tmp_path):
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(2, (260, 3), generator=generator)
    x = torch.rand(260, 3, 8, 8, generator=generator) / 2 + y[..., None, None] / 2
    model = CARDClassifier(prior_epochs=4, diffusion_epochs=2)
    model.fit(TensorDataset(x[:200], y[:200]), None)
    model.calibrate(TensorDataset(x[200:], y[200:]), None, method="risk").save(tmp_path / "saved")
    assert model.score(x[200:], y[200:]) > 0.9
    assert (cardcp.load(tmp_path / "saved").predict_set(x[:9]) == model.predict_set(x[:9])).all()


def test_the_commands(call, tmp_path):
    x, y = table(500, 0)
    x.join(y).assign(b=y.b.map({0: "no", 1: "yes"})).to_csv("rows.csv", index=False)
    x, y = table(60, 1)
    x.join(y).assign(b=y.b.map({0: "no", 1: "yes"})).to_csv("new.csv", index=False)
    data = ["data=table", "data.path=rows.csv", "data.target=[a,b,c,d,never]", "run=run"]
    quick = ["model.prior.epochs=15", "model.diffusion.epochs=8"]
    out = call("train", *data, *quick, "data.task=multilabel").ok().out
    assert "Hamming loss" in out and "all the true labels for 90 of every 100" in out
    assert "90% of a row's true labels" in call("calibrate", "run=run", "method=risk").ok().out
    (risk,) = (tmp_path / "run/calibration").glob("risk*")
    metrics = json.loads((risk / "metrics.json").read_text())
    assert metrics["coverage"] == pytest.approx(1 - metrics["risk"])
    call("predict", "run=run", f"calibration={risk.name}", "input=new.csv").ok()
    written = pd.read_csv("predictions.csv")
    assert [*written] == [
        "labels",
        "set",
        *(f"p_{name}" for name in NAMES),
        "novelty",
        "novelty_column",
    ]
    assert (["a" in json.loads(labels) for labels in written["labels"]] == y.a).mean() > 0.85
    call("evaluate", "run=run", "input=new.csv").ok()
