"""`method="abstain"` keeps the error among its answers under alpha."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from cardcp import CARDClassifier, CardcpError, CardcpWarning, ConformalClassifier, load
from cardcp.conformal.abstain import learn_then_test


def classifier(n, seed=0, overconfidence=1.0):
    random = np.random.default_rng(seed)
    logits = 4 * random.normal(size=(n, 5))
    labels = (softmax(logits, 1).cumsum(1) < random.random((n, 1))).sum(1)
    return overconfidence * logits, labels


@pytest.mark.parametrize("overconfidence", [1, 30])
def test_the_promise_fails_in_at_most_delta_of_calibrations(overconfidence):
    logits, labels = classifier(5000, 0, overconfidence)
    wrong, failed, answered = logits.argmax(1) != labels, [], []
    for seed in range(100):
        rows = np.random.default_rng(seed).choice(len(labels), 800)
        model = ConformalClassifier("abstain", alpha=0.1, delta=0.2)
        accepted = model.calibrate(logits[rows], labels[rows]).accepts(logits)
        failed.append(wrong[accepted].sum() > 0.1 * accepted.sum())
        answered.append(accepted.mean())
    most = (
        wrong[np.argsort(-softmax(logits / overconfidence, 1).max(1))].cumsum() / np.arange(1, 5001)
        <= 0.1
    ).mean()
    assert np.mean(failed) <= 0.28 and 0.85 * most < np.mean(answered) < most


def test_the_threshold_that_is_shown_is_the_one_that_accepts():
    model = ConformalClassifier("abstain", alpha=0.05).calibrate(*classifier(3000, 0, 3))
    logits, fitted = classifier(1000, 1, 3)[0], model.fitted_
    top = softmax(logits / fitted["score"]["temperature"], 1).max(1)
    assert 0.5 < fitted["threshold"] < 1
    assert (model.accepts(logits) == (top >= fitted["threshold"])).all()


def test_a_rejected_hypothesis_hands_on_its_level():
    """Of 22, 30 and 40 answers, 0, 1 and 1 are wrong: p-values of 0.098, 0.184 and 0.080."""
    confidence, wrong = -torch.arange(40.0), torch.arange(40) == 25
    thresholds = -torch.tensor([21.0, 29, 39])

    def found(*levels):
        return learn_then_test(confidence, wrong, thresholds, torch.tensor(levels), 0.1)

    assert found(0.09, 0.0, 0.0) == np.inf
    assert found(0.1, 0.0, 0.05) == -21
    assert found(0.1, 0.09, 0.0) == found(0.0, 0.1, 0.081) == -39


def test_too_few_rows_answer_nothing_and_say_how_many_are_needed():
    logits = classifier(114)[0]
    model, labels = ConformalClassifier("abstain", alpha=0.02), logits.argmax(1)
    with pytest.warns(CardcpWarning, match="at least 114 calibration rows, and there are 113"):
        model.calibrate(logits[1:], labels[1:])
    assert not model.accepts(1000 * logits).any() and model.predict_set(logits).all()
    assert model.fitted_["threshold"] is None
    assert model.calibrate(logits, labels).accepts(logits).all()
    assert model.fitted_["threshold"] == 0
    with pytest.warns(CardcpWarning, match="nothing is answered. That needs 114 confident rows"):
        assert not model.calibrate(logits, np.arange(114) % 5).accepts(logits).any()


@pytest.mark.parametrize(
    ("n", "alpha"), [(44, 0.1), (100, 0.1), (300, 0.1), (300, 0.02), (600, 0.02)]
)
def test_a_modest_classifier_that_is_always_right_answers_everything(n, alpha):
    random = np.random.default_rng(0)
    logits = np.eye(10)[labels := np.arange(n) % 10] + 0.1 * random.normal(size=(n, 10))
    assert (
        ConformalClassifier("abstain", alpha=alpha).calibrate(logits, labels).accepts(logits).all()
    )


def test_a_set_is_the_top_class_or_every_class_and_is_saved(tmp_path):
    logits, labels = classifier(2000)
    ConformalClassifier("abstain", delta=0.05).calibrate(logits, labels).save(tmp_path / "saved")
    model = load(tmp_path / "saved")
    accepted, sets = model.accepts(logits), model.predict_set(logits)
    assert model.delta == 0.05 and 0.3 < accepted.mean() < 0.9 and sets[~accepted].all()
    assert (sets[accepted] == np.eye(5)[logits.argmax(1)][accepted]).all()


def test_what_cannot_abstain_is_refused():
    logits, labels = classifier(100)
    with pytest.raises(CardcpError, match='Only method="abstain"'):
        ConformalClassifier().calibrate(logits, labels).accepts(logits)
    with pytest.raises(CardcpError, match="delta is 1"):
        ConformalClassifier("abstain", delta=1).calibrate(logits, labels)
    with pytest.raises(CardcpError, match="need method=cp or ncp"):
        ConformalClassifier("abstain").calibrate(logits, labels, by=labels)


def test_our_classifier_declines_doubtful_and_unfamiliar_rows():
    x, y = classifier(2400)
    model = CARDClassifier(
        prior_epochs=15, diffusion_epochs=2, settings={"model.prior.trees": False}
    )
    model.fit(x[:600], y[:600]).calibrate(x[600:1600], y[600:1600], 0.1, "abstain", delta=0.05)
    accepted = model.accepts(x[1600:])
    assert accepted.mean() > 0.3 and (model.predict(x[1600:]) != y[1600:])[accepted].mean() < 0.12
    assert model.predictor_(torch.tensor(x[1600:]))["accepted"].tolist() == accepted.tolist()
    assert not model.accepts(np.eye(5) * 999).any()


@pytest.mark.plots
def test_by_command(call):
    logits, labels = classifier(3000)
    np.savez("known.npz", logits=logits, labels=labels)
    keys = "data=logits", "data.path=known.npz", "method=abstain", "method.delta=0.05"
    said = call("train", *keys, "run=run").ok().out
    assert "With probability 95% over the calibration rows, at most 10% of the answers" in said
    (path,) = Path("run/calibration").glob("*/metrics.json")
    metrics = json.loads(path.read_text())
    assert 0.3 < metrics["answered"] < 0.9 and metrics["answered_error"] < 0.12
    page = Path("run/report.html").read_text()
    assert "Risk against coverage" in page and "The limit holds" in page
    call("predict", "run=run", "input=known.npz").ok()
    assert pd.read_csv("predictions.csv").accepted.tolist() == load("run").accepts(logits).tolist()

    assert "their error" in call("report", "runs=.").ok().out

    call("evaluate", "run=run", "input=known.npz", "check=true").ok()
    np.savez("worse.npz", logits=logits, labels=np.where(np.arange(3000) % 10, labels, 0))
    failed = call("evaluate", "run=run", "input=worse.npz", "check=true")
    assert failed.code == 3 and "Too many answers are wrong" in failed.out
    call("train", "data=diabetes", "method=abstain").refused("is for one class a row")
