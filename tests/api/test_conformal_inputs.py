"""The schema that calibration fixes, the check of labels, masks, and rules that always hold."""

import json
import tempfile
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

from cardcp import CardcpError, CardcpWarning, ConformalClassifier, ConformalRegressor, load
from cardcp.conformal.temperature import fit_blend, fit_temperature
from cardcp.data.label_order import label_misfit

ANIMALS = np.array(["bird", "cat", "dog"])
FEW = settings(max_examples=20, deadline=None, derandomize=True)
LABELS = [["u", "v", "w"], [0, 1, 2], [30, 10, 20], [("a", 1), ("a", 2), ("b", 1)], [" a", "a", 1]]
MASKS = [-100.0, -1e4, -1e9, -np.inf, np.finfo("f4").min, np.finfo("f8").min]


def classified(n, classes=3, seed=0, sharpness=2.0, bias=0.0):
    rng = np.random.default_rng(seed)
    logits = sharpness * rng.normal(size=(n, classes)) + bias
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def masked(n=1000, classes=8):
    """Logits, the classes that each row allows, and labels. A third of the rows allow only one."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(n, classes))
    allowed = (rng.random(logits.shape) < 0.5) & (np.arange(n) % 3 > 0)[:, None]
    allowed[np.arange(n), rng.integers(classes, size=n)] = True
    noisy = np.where(allowed, logits + rng.gumbel(size=logits.shape), -np.inf)
    return logits, allowed, noisy.argmax(1)


def reloaded(calibrator):
    with tempfile.TemporaryDirectory() as folder:
        calibrator.save(folder)
        return load(folder)


def one_by_one(predict, *arrays):
    rows = range(len(arrays[0]))
    return np.concatenate([predict(*(each[i : i + 1] for each in arrays)) for i in rows])


@FEW
@given(
    st.integers(0, 999),
    st.sampled_from([{}, {"method": "classwise"}, {"method": "ncp", "k": 30}]),
    st.sampled_from(["lac", "aps", "raps", "saps"]),
    st.sampled_from(LABELS),
    st.permutations(range(3)),
    st.booleans(),
)
def test_a_set_is_unchanged_by_other_rows_column_order_and_saving(
    seed, method, score, names, order, as_probabilities
):
    logits, labels = classified(330, seed=seed)
    logits[::4][logits[::4] == logits[::4].min(1, keepdims=True)] = -1e9
    outputs = pd.DataFrame(softmax(logits, 1) if as_probabilities else logits, columns=names)
    features = pd.DataFrame(0.1 * (logits > 0), columns=names)
    sets = ConformalClassifier(score=score, **method)
    sets.calibrate(outputs[30:], labels[30:], features[30:])
    new = outputs[:30], features[:30]
    whole = sets.predict_set(*new)
    assert np.array_equal(one_by_one(sets.predict_set, *new), whole)
    assert np.array_equal(
        reloaded(sets).predict_set(*(f.iloc[::-1, order] for f in new)), whole[::-1]
    )
    assert np.array_equal(sets.predict_set(*(f.iloc[3, order].to_dict() for f in new)), whole[3:4])


@FEW
@given(
    st.integers(0, 999),
    st.sampled_from([{}, {"method": "ncp", "k": 30}, {"method": "ncp", "radius": 1.5}]),
    st.sampled_from(LABELS),
    st.permutations(range(3)),
)
def test_an_interval_is_unchanged_by_other_rows_column_order_and_saving(seed, method, names, order):
    rng = np.random.default_rng(seed)
    mean = pd.DataFrame(rng.normal(size=(330, 3)) * [1, 50, 1e4], columns=names)
    y, features = mean + rng.normal(size=(330, 3)) * [1, 5, 99], (mean > 0) * 0.7
    bands = ConformalRegressor(**method).calibrate(mean[30:], y[30:], features[30:])
    new = mean[:30], features[:30]
    whole = bands.predict_interval(*new)
    assert np.array_equal(one_by_one(bands.predict_interval, *new), whole)
    again = reloaded(bands.calibrate(mean[30:], y.iloc[30:, order], features[30:]))
    assert np.array_equal(again.predict_interval(*(f.iloc[::-1, order] for f in new)), whole[::-1])


@pytest.mark.parametrize("width", [2, 40, 600])
@pytest.mark.parametrize(
    "keys", [{"k": 50}, {"k": 50, "exact": False}, {"weighting": "ball"}, {"radius": 0.3}]
)
def test_ncp_breaks_ties_among_neighbours_alike_in_any_batch(width, keys):
    rng = np.random.default_rng(0)
    points = 0.3 * np.indices((3, 3)).reshape(2, 9).T if width == 2 else rng.normal(size=(9, width))
    which = rng.integers(9, size=1200)
    features, y = points[which], (1 + which) * rng.normal(size=1200)
    bands = ConformalRegressor("ncp", **keys).calibrate(0 * y, y, features)
    whole = bands.predict_interval(0 * y, features)
    assert bands.fitted_["fell_back"] is None
    assert np.array_equal(one_by_one(bands.predict_interval, np.zeros(9), points)[which], whole)
    assert (np.abs(y) <= whole[:, 1]).mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("scale", [1e-60, 1, 1e140])
def test_ncp_adapts_at_any_scale_and_beside_a_wild_row(scale):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, 2000)
    y, x[:4] = x * rng.normal(size=2000), 1e9
    bands = ConformalRegressor("ncp", k=200, bandwidth=scale).calibrate(0 * y, y, x * scale)
    ends = bands.predict_interval([0, 0], np.array([2, 9]) * scale)
    assert ends[:, 1] == pytest.approx([2 * 1.645, 9 * 1.645], rel=0.2)


def test_huge_numbers_work_or_meet_a_stated_limit():
    mean, y = np.random.default_rng(0).normal(size=(2, 300, 2))
    expected = ConformalRegressor().calibrate(mean, y).predict_interval(mean)
    found = ConformalRegressor().calibrate(mean * 1e200, y * 1e200).predict_interval(mean * 1e200)
    np.testing.assert_allclose(found / 1e200, expected)
    ncp = ConformalRegressor("ncp", k=30)
    for call in (
        lambda: ncp.calibrate(mean * 1e200, y * 1e200),
        lambda: ncp.calibrate(mean, y, mean * 1e200),
        lambda: ncp.calibrate(mean, y, mean).predict_interval(mean, mean * 1e200),
        lambda: ConformalRegressor().calibrate(mean, y * 1e307),
        lambda: ConformalClassifier().calibrate(np.abs(mean) * 1e200, y[:, 0] > 0),
    ):
        with pytest.raises(CardcpError, match="the limit is"):
            call()


def test_columns_named_after_the_classes_are_the_classes():
    logits, labels = classified(600)
    frame, names = pd.DataFrame(softmax(logits, 1), columns=ANIMALS), ANIMALS[labels]
    turned = frame[["dog", "bird", "cat"]]
    sets = ConformalClassifier(score="lac").calibrate(frame.to_numpy(), names)
    expected = sets.predict_set(frame)
    assert np.array_equal(sets.predict_set(turned), expected)
    assert np.array_equal(sets.predict_set(turned.iloc[4]), expected[4:5])
    assert sets.calibrate(turned, names).classes_.tolist() == ["dog", "bird", "cat"]
    assert np.array_equal(sets.predict_set(frame), expected[:, [2, 0, 1]])
    with pytest.raises(CardcpError, match="no column 'cat'"):
        sets.predict_set(frame.rename(columns={"cat": "cow"}))
    sets.set_params(classes=ANIMALS).calibrate(turned, names)
    assert np.array_equal(sets.predict_set(turned), expected)
    with pytest.warns(CardcpWarning, match="an array is read in that of the classes"):
        sets.predict_set(turned.to_numpy())
    numbered = turned.set_axis([2, 0, 1], axis=1)
    sets = ConformalClassifier(score="lac").calibrate(numbered, labels)
    assert np.array_equal(sets.predict_set(numbered), expected)


def test_predictions_are_matched_to_the_names_of_y():
    y = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)) * [1, 99], columns=["a", "b"])
    bands = ConformalRegressor().calibrate(np.zeros((200, 2)), y)
    expected = bands.predict_interval([[1, 2]])
    assert np.array_equal(bands.predict_interval({"b": 2, "a": 1}), expected)


def test_masked_arrays_are_missing_and_strides_do_not_matter():
    logits, labels = classified(300)
    gaps = np.arange(300) == 7
    for call in (
        lambda: ConformalRegressor().calibrate(labels, np.ma.array(labels, mask=gaps)),
        lambda: ConformalClassifier().calibrate(logits, np.ma.array(labels, mask=gaps)),
        lambda: ConformalClassifier().calibrate(np.ma.masked_greater(logits, 4), labels),
    ):
        with pytest.raises(CardcpError, match=r"masked|missing"):
            call()
    sets = ConformalClassifier().calibrate(logits[::-1], labels[::-1])
    assert np.array_equal(sets.predict_set(logits[::-1][:1]), sets.predict_set(logits)[-1:])


@pytest.mark.parametrize(("n", "share"), [(2000, 0.3), (2000, 0.02), (300, 0.02), (60, 0.5)])
def test_one_column_for_the_first_class_is_refused(n, share):
    rng = np.random.default_rng(0)
    fraud = np.arange(n) < share * n
    p = expit(2.5 * rng.normal(2.5 * fraud - 1.25) + np.log(share / (1 - share)))
    labels = np.where(fraud, "fraud", "legit")
    with pytest.raises(CardcpError, match=r"'legit', 'fraud'.*classes="):
        ConformalClassifier().calibrate(p, labels)
    with pytest.warns(CardcpWarning, match="The order that you gave is used"):
        ConformalClassifier(classes=["fraud", "legit"]).calibrate(p, labels)
    with warnings.catch_warnings(action="error"):
        sets = ConformalClassifier(classes=["legit", "fraud"]).calibrate(p, labels)
    assert sets.predict_set(p).sum(1).mean() < 1.3


def test_the_order_that_fits_is_named():
    logits, labels = classified(600, 12, sharpness=3)
    with pytest.raises(CardcpError, match="timm numbers classes: 'kind_0', 'kind_1', 'kind_2'"):
        ConformalClassifier().calibrate(logits, [f"kind_{label}" for label in labels])
    logits, labels = classified(2000, 6)
    for order in ([1, 2, 3, 4, 5, 0], [0, 1, 2, 4, 3, 5]):
        with pytest.raises(CardcpError, match=f"seems to be {str(order)[1:-1]}"):
            ConformalClassifier().calibrate(logits[:, order], labels)


@pytest.mark.parametrize("classes", [2, 3, 30])
@pytest.mark.parametrize("sharpness", [0, 0.1, 1])
@pytest.mark.parametrize("n", [12, 100, 2000])
def test_a_weak_or_imbalanced_or_reweighted_classifier_is_not_refused(classes, sharpness, n):
    bias = -np.linspace(0, 4, classes)
    for seed in range(5):
        logits, labels = classified(n, classes, seed, sharpness, bias)
        noise = 0.3 * np.random.default_rng(seed + 99).normal(size=logits.shape)
        for outputs in (logits, logits - bias + noise, logits - 2 * bias):
            assert not label_misfit(torch.tensor(outputs), torch.tensor(labels), range(classes))


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("seed", range(4))
def test_a_half_trained_network_is_not_refused(seed):
    x, y = load_digits(return_X_y=True)
    p = MLPClassifier((16,), max_iter=10, random_state=seed).fit(x[::3], y[::3]).predict_proba(x)
    assert (p.argmax(1) == y).mean() < 0.35
    assert ConformalClassifier().calibrate(p[1::3], y[1::3]).classes_.tolist() == [*range(10)]


def test_probabilities_after_one_column_of_logits_are_warned_of():
    logits, labels = classified(600, 2)
    z = logits[:, 1] - logits[:, 0]
    sets = reloaded(ConformalClassifier().calibrate(z, labels))
    with pytest.warns(CardcpWarning, match="Calibration had logits"):
        sets.predict_set(expit(z[:10]))
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(one_by_one(sets.predict_set, z[:50]), sets.predict_set(z[:50]))


@pytest.mark.parametrize("mask", MASKS)
def test_masked_classes_give_the_sets_of_minus_30(mask):
    logits, allowed, labels = masked()
    usual, given = np.where(allowed, logits, -30), np.where(allowed, logits, mask)
    expected = ConformalClassifier().calibrate(usual, labels).predict_set(usual)
    sets = reloaded(ConformalClassifier().calibrate(given, labels))
    assert np.array_equal(sets.predict_set(given), expected)
    assert sets.fitted_["score"]["temperature"] == pytest.approx(1, abs=0.25)

    def fitted(values):
        f, y = torch.tensor(values).float(), torch.tensor(labels)
        return [fit_temperature(lambda t: f / t, y), *fit_blend(f, [f], y)]

    assert fitted(given) == pytest.approx(fitted(usual))


def test_zero_probabilities_and_one_huge_logit_are_masks_too():
    logits, allowed, labels = masked()
    usual, p = np.where(allowed, logits, -30), softmax(np.where(allowed, logits, -np.inf), 1)
    found = [
        ConformalClassifier(score="lac").calibrate(v, labels).predict_set(v) for v in (usual, p)
    ]
    assert (found[0] == found[1]).mean() > 0.999
    logits, labels = classified(900, 2)
    z, sure, sign = logits[:, 1] - logits[:, 0], np.arange(900) % 3 == 0, 2 * labels - 1
    forms = [np.where(sure, size * sign, z) for size in (30, 1e9)]
    found = [ConformalClassifier(alpha=0.03).calibrate(v, labels).predict_set(v) for v in forms]
    assert np.array_equal(*found)


def test_large_logits_are_no_masks():
    logits, labels = classified(2000, 5)
    for outputs, temperature in ((40 * logits, 40), (logits - 500, 1)):
        fitted = ConformalClassifier().calibrate(outputs, labels).fitted_
        assert fitted["score"]["temperature"] == pytest.approx(temperature, rel=0.15)


def test_a_format_1_calibrator_reads_masks_as_it_did(tmp_path):
    logits, allowed, labels = masked()
    usual, given = np.where(allowed, logits, -30), np.where(allowed, logits, -1e9)
    ConformalClassifier().calibrate(usual, labels).save(tmp_path / "sets")
    path = tmp_path / "sets/calibrator.json"
    stored = json.loads(path.read_text())
    for key in ("names", "floor", "unit_share", "feature_names"):
        del stored["inputs"][key]
    path.write_text(json.dumps(stored))
    sets = load(tmp_path / "sets")
    assert not np.array_equal(sets.predict_set(given), sets.predict_set(usual))


@pytest.mark.parametrize("face", [ConformalClassifier, ConformalRegressor])
def test_clone_gives_the_same_arguments_and_no_calibration(face):
    logits, labels = classified(300, 2)
    first = face("ncp", alpha=0.2, k=30).calibrate(logits[:, 1], labels)
    second = clone(first)
    assert second.get_params() == first.get_params() and second.set_params(k=9).k == 9
    with pytest.raises(CardcpError, match="not calibrated"):
        second.save("unused")
    with pytest.raises(CardcpError, match="Did you mean alpha"):
        second.set_params(alfa=1)
