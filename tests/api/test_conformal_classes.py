"""`ConformalClassifier`, `ConformalRegressor` and `load`, with the cases that users trip over."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from torch.utils._python_dispatch import TorchDispatchMode

from cardcp import CardcpError, CardcpWarning, ConformalClassifier, ConformalRegressor, load


def classified(n, classes=5, seed=0, sharpness=2.0):
    rng = np.random.default_rng(seed)
    logits = sharpness * rng.normal(size=(n, classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def measured(n, seed=0):
    """Predictions, true values, and a feature that says how noisy they are."""
    rng = np.random.default_rng(seed)
    mean, x = rng.normal(size=n), rng.uniform(0.1, 3, n)
    return mean, mean + x**2 * rng.normal(size=n), x[:, None]


def covers(sets, labels):
    return sets[np.arange(len(labels)), labels].mean()


def inside(ends, y):
    return (ends[..., 0] <= y) & (y <= ends[..., 1])


LOGITS, LABELS = classified(2000)
NEW, NEW_LABELS = classified(4000, seed=1)


@pytest.mark.parametrize("method", ["cp", "ncp"])
def test_eight_rows_warn_and_keep_everything_and_nine_do_not(method):
    y = np.arange(1.0, 10)
    with pytest.warns(CardcpWarning, match="at least 9 calibration rows"):
        assert ConformalClassifier(method).calibrate(LOGITS[:8], LABELS[:8]).predict_set(NEW).all()
    with pytest.warns(CardcpWarning, match="at least 9 calibration rows"):
        ends = ConformalRegressor(method, k=3).calibrate(0 * y[:8], y[:8]).predict_interval([0])
    assert ends.tolist() == [[-np.inf, np.inf]]
    ends = ConformalRegressor(method, k=3).calibrate(0 * y, y).predict_interval([0])
    np.testing.assert_allclose(ends, [[-9, 9]])
    assert not ConformalClassifier(method).calibrate(LOGITS[:9], LABELS[:9]).predict_set(NEW).all()


def test_equal_residuals_are_all_covered():
    mean = np.random.default_rng(0).integers(100, size=300) / 8
    ends = ConformalRegressor().calibrate(mean, mean + 0.5).predict_interval(mean)
    assert inside(ends, mean + 0.5).all()


@pytest.mark.parametrize("score", ["aps", "raps", "lac", "saps"])
@pytest.mark.parametrize("kind", ["equal", "one-hot", "float16", "votes"])
def test_tied_outputs_cover_and_a_confident_row_does_not_get_every_class(score, kind):
    def outputs(logits):
        votes = np.random.default_rng(0).multinomial(5, softmax(logits, 1)) / 5
        one_hot = np.eye(5)[logits.argmax(1)]
        return {"equal": 0 * logits, "one-hot": one_hot, "votes": votes}.get(
            kind, softmax(9 * logits, 1).astype("f2")
        )

    sets = ConformalClassifier(score=score, alpha=0.2).calibrate(outputs(LOGITS), LABELS)
    assert covers(sets.predict_set(outputs(NEW)), NEW_LABELS) > 0.77
    if kind != "equal":
        assert not sets.predict_set([[1.0, 0, 0, 0, 0]]).all()


def test_probabilities_are_never_softmaxed_twice():
    def sets(known, new):
        return (
            ConformalClassifier(score="lac", temperature=1)
            .calibrate(known, LABELS)
            .predict_set(new)
        )

    expected = sets(LOGITS, NEW)
    p, new_p = softmax(LOGITS, 1), softmax(NEW, 1)
    for known, new in (
        (p, new_p),
        (LOGITS, new_p),
        (LOGITS, new_p.astype("f2")),
        (p, new_p * 0.97),
    ):
        assert (sets(known, new) == expected).mean() > 0.999
    with pytest.raises(CardcpError, match="Pass probabilities here too"):
        sets(p, NEW)


@pytest.mark.parametrize("form", [lambda z: z, lambda z: softmax(z, 1).round(2)])
def test_how_a_row_is_read_does_not_depend_on_its_batch(form):
    logits, labels = classified(1100, 60)
    sets = ConformalClassifier().calibrate(form(logits[:1000]), labels[:1000])
    new = np.concatenate([form(logits[1000:]), softmax(logits[1000:], 1).round(2)])
    alone = np.concatenate([sets.predict_set(row[None]) for row in new])
    np.testing.assert_array_equal(alone, sets.predict_set(new))


def test_numbers_written_as_text_keep_their_order():
    logits, labels = classified(600, 12)
    sets = ConformalClassifier().calibrate(logits, labels.astype(str))
    assert sets.classes_.tolist() == [str(label) for label in range(12)]


def test_duplicates_among_wide_features_do_not_bias_the_neighbours():
    rng = np.random.default_rng(0)
    features, y = rng.normal(size=(8, 600))[rng.integers(8, size=3000)], rng.normal(size=3000)
    bands = ConformalRegressor("ncp", k=50, bandwidth=10).calibrate(0 * y, y, features)
    assert bands.predict_interval(0 * y, features)[:, 1].mean() == pytest.approx(1.645, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"method": "ncp", "k": 3}, 2000, "too small for this alpha"),
        ({"method": "ncp"}, 500, "fell back to plain CP"),
        ({"k": 50}, 500, "does not use k"),
    ],
)
def test_surprises_are_warned_of(settings, rows, message):
    with pytest.warns(CardcpWarning, match=message):
        ConformalRegressor(**settings).calibrate(*measured(rows))


@pytest.mark.parametrize("duplicated", [False, True])
@pytest.mark.parametrize(
    "settings", [{"k": 1}, {"k": 5}, {"k": 50}, {"k": 50, "bandwidth": 1e-9}, {"radius": 1e-9}]
)
def test_ncp_covers_held_out_rows_whatever_its_settings(settings, duplicated):
    mean, y, x = measured(8000)
    if duplicated:
        mean, y, x = (a[np.random.default_rng(0).integers(300, size=8000)] for a in (mean, y, x))
    bands = ConformalRegressor("ncp", **settings).calibrate(mean[:4000], y[:4000], x[:4000])
    assert inside(bands.predict_interval(mean[4000:], x[4000:]), y[4000:]).mean() > 0.875


def test_aps_is_randomised_which_keeps_a_long_tail_of_classes_out():
    logits, labels = classified(3000, 1000, sharpness=1.0)
    confident = np.arange(3000) % 10 > 0
    logits[confident, labels[confident]] += 12
    sets = ConformalClassifier(score="aps", empty="allow", temperature=1)
    sets = sets.calibrate(logits[:1500], labels[:1500]).predict_set(logits[1500:])
    assert covers(sets, labels[1500:]) == pytest.approx(0.9, abs=0.03)
    assert sets[confident[1500:]].sum(1).mean() < 2
    assert not sets[confident[1500:]].any(1).all()  # u sometimes leaves even the top class out


def test_the_three_rules_for_empty_sets():
    found = {
        rule: ConformalClassifier(score="aps", alpha=0.3, empty=rule)
        .calibrate(LOGITS, LABELS)
        .predict_set(NEW)
        for rule in ("never", "pad", "allow")
    }
    assert [sets.any(1).all() for sets in found.values()] == [True, True, False]
    coverage = [covers(sets, NEW_LABELS) for sets in found.values()]
    assert coverage[::2] == pytest.approx([0.7, 0.7], abs=0.042)
    assert coverage[1] > coverage[2] + 0.03
    kept = found["allow"].any(1)
    np.testing.assert_array_equal(found["pad"][kept], found["allow"][kept])


@pytest.mark.parametrize("method", ["cp", "ncp", "classwise"])
def test_a_row_gets_the_same_set_in_any_batch_or_place(method):
    sets = ConformalClassifier(method, "aps", k=40).calibrate(LOGITS, LABELS, LOGITS.round())
    new = NEW[:512]
    whole = sets.predict_set(new, new.round())
    for size in (1, 7):
        parts = [
            sets.predict_set(part, part.round()) for part in np.split(new, range(size, 512, size))
        ]
        np.testing.assert_array_equal(np.concatenate(parts), whole)
    np.testing.assert_array_equal(sets.predict_set(new[::-1], new[::-1].round()), whole[::-1])
    assert covers(whole, NEW_LABELS[:512]) == pytest.approx(0.9, abs=0.045)  # so also one by one
    assert sets.predict_set(new[:0], new[:0]).shape == (0, 5)


def test_a_row_gets_the_same_interval_in_any_batch():
    bands = ConformalRegressor("ncp").calibrate(*measured(2000))
    mean, _, x = measured(100, seed=1)
    alone = [bands.predict_interval(mean[i : i + 1], x[i : i + 1]) for i in range(100)]
    np.testing.assert_array_equal(np.concatenate(alone), bands.predict_interval(mean, x))
    assert bands.fitted_["fell_back"] is None


@pytest.mark.parametrize("names", [[1, 2, 3], [-1, 1], ["cat", "dog", "émeu"], [False, True]])
def test_labels_come_back_as_given(names):
    logits, labels = classified(300, len(names))
    expected = ConformalClassifier().calibrate(logits, labels).predict_set(logits)
    sets = ConformalClassifier().calibrate(pd.DataFrame(logits), pd.Series(np.array(names)[labels]))
    assert sets.classes_.tolist() == names
    np.testing.assert_array_equal(sets.predict_set(torch.tensor(logits)), expected)


@pytest.mark.parametrize(
    "form", [lambda z: z, lambda z: z[:, None], lambda z: 1 / (1 + np.exp(-z))]
)
def test_one_logit_or_probability_a_row(form):
    logits, labels = classified(4000, 2, sharpness=1.0)
    outputs = form(logits[:, 1] - logits[:, 0])
    sets = ConformalClassifier(score="lac").calibrate(outputs[:2000], labels[:2000])
    found = sets.predict_set(outputs[2000:])
    assert (
        covers(found, labels[2000:]) == pytest.approx(0.9, abs=0.03) and found.sum(1).mean() < 1.5
    )
    alone = [sets.predict_set(outputs[i : i + 1]) for i in range(2000, 2050)]
    np.testing.assert_array_equal(np.concatenate(alone), found[:50])


def test_a_class_absent_from_calibration_keeps_its_column():
    seen = LABELS != 2
    assert (
        ConformalClassifier().calibrate(LOGITS[seen], LABELS[seen]).predict_set(NEW).shape[1] == 5
    )
    with pytest.warns(CardcpWarning, match="1 of 5 classes"):
        sets = ConformalClassifier("classwise", classes=list("edcba"))
        sets.calibrate(LOGITS[seen], np.array(list("edcba"))[LABELS[seen]])
    assert sets.predict_set(NEW).all(0).tolist() == [False, False, True, False, False]


def test_shapes_of_y_never_broadcast_and_several_targets_are_covered_jointly():
    mean, y, _ = measured(500)
    expected = ConformalRegressor().calibrate(mean, y).predict_interval(mean)
    found = ConformalRegressor().calibrate(mean[:, None], y).predict_interval(mean)
    np.testing.assert_array_equal(found, expected)
    y = np.random.default_rng(0).normal(size=(6000, 3)) * [1, 1000, 0.001]
    ends = ConformalRegressor().calibrate(0 * y[:3000], y[:3000]).predict_interval(0 * y[3000:])
    assert ends.shape == (3000, 3, 2)
    assert inside(ends, y[3000:]).all(1).mean() == pytest.approx(0.9, abs=0.025)
    assert ends[0, :, 1] / [1, 1000, 0.001] == pytest.approx([2.1] * 3, rel=0.15)


def test_20_000_rows_make_no_square_array():
    class Largest(TorchDispatchMode):
        cells = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.cells = max(self.cells, result.numel() if torch.is_tensor(result) else 0)
            return result

    mean, y, x = measured(20_000)
    with Largest() as largest:
        bands = ConformalRegressor("ncp", k=50, bandwidth=1).calibrate(mean, y, x)
        assert len(bands.predict_interval(mean, x)) == 20_000
    assert 20_000 < largest.cells < 25_000_000
    with Largest() as largest:  # tuning tries wide neighbourhoods, in blocks of a fixed size
        logits, labels = classified(20_000)
        assert (
            len(ConformalClassifier("ncp").calibrate(logits, labels).predict_set(logits)) == 20_000
        )
    assert 20_000 < largest.cells <= 2**25


def test_saved_calibrators_answer_the_same_in_a_process_without_lightning_or_hydra(tmp_path):
    sets = ConformalClassifier("ncp", k=50, alpha=np.float32(0.1), random_state=3)
    sets.calibrate(softmax(LOGITS, 1), np.array(list("abcde"))[LABELS]).save(tmp_path / "sets")
    bands = ConformalRegressor("ncp").calibrate(*measured(2000))
    for _ in range(2):
        bands.save(tmp_path / "bands")
    mean, _, x = measured(50, seed=1)
    np.savez(tmp_path / "new", p=softmax(NEW[:50], 1), mean=mean, x=x)
    program = """
import json, sys, numpy, cardcp
new, sets, bands = numpy.load("new.npz"), cardcp.load("sets"), cardcp.load("bands")
found = sets.predict_set(new["p"]), sets.classes_, bands.predict_interval(new["mean"], new["x"])
assert not {"lightning", "hydra", "omegaconf"} & set(sys.modules)
print(json.dumps([each.tolist() for each in found]))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path))
    expected = (
        sets.predict_set(softmax(NEW[:50], 1)),
        sets.classes_,
        bands.predict_interval(mean, x),
    )
    assert found == [each.tolist() for each in expected]
    again = load(tmp_path / "sets")
    assert (again.method, again.k, again.alpha, again.random_state) == ("ncp", 50, 0.1, 3)


def test_save_leaves_other_files_alone_and_load_names_what_is_wrong(tmp_path):
    sets = ConformalClassifier().calibrate(LOGITS, LABELS)
    sets.save(tmp_path / "a")
    with pytest.raises(CardcpError, match="holds other files"):
        sets.save(tmp_path)
    with pytest.raises(CardcpError, match="no model or calibrator"):
        load(tmp_path / "b")
    (tmp_path / "a/calibrator.safetensors").write_bytes(b"")
    with pytest.raises(CardcpError, match="damaged"):
        load(tmp_path / "a")


def spoilt(array, value):
    array = array.astype(type(value))
    array[7] = value
    return array


def calibrated(*features, **settings):
    return ConformalClassifier(**settings).calibrate(LOGITS, LABELS, *features)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: calibrated().calibrate(spoilt(LOGITS, np.nan), LABELS), "NaN.*row 7"),
        (lambda: calibrated().predict_set(spoilt(NEW, np.inf)), "infinite.*row 7"),
        (lambda: calibrated().predict_set(spoilt(NEW, -np.inf)), "rules out every class"),
        (lambda: calibrated().calibrate(LOGITS, LABELS[1:]), "labels has 1,999 rows"),
        (lambda: calibrated(LOGITS[1:]), "features has 1,999 rows"),
        (lambda: calibrated().calibrate(LOGITS, spoilt(LABELS, 5)), "neither column numbers"),
        (lambda: calibrated().calibrate(LOGITS, spoilt(LABELS, -1)), "neither column numbers"),
        (lambda: calibrated().calibrate(LOGITS, spoilt(LABELS, np.nan)), "missing values"),
        (
            lambda: calibrated().calibrate(LOGITS[LABELS < 4], LABELS[LABELS < 4] + 1),
            "another order",
        ),
        (lambda: calibrated().calibrate(LOGITS, np.array(list("cabed"))[LABELS]), "another order"),
        (lambda: calibrated(classes=[0, 1, 2, 3, 9]), "label 4 is not among"),
        (lambda: calibrated(classes=list("abcde")), r"np.array\(classes\)\[labels\]"),
        (lambda: calibrated().calibrate(LOGITS[:0], LABELS[:0]), "no rows"),
        (lambda: calibrated(LOGITS, method="ncp").predict_set(NEW), "Pass features="),
        (lambda: calibrated().predict_set(NEW, NEW), "had no features"),
        (lambda: calibrated().predict_set(NEW[0]), r"\(rows, 5\), even for one row"),
        (lambda: ConformalClassifier().predict_set(NEW), "Call calibrate first"),
        (lambda: ConformalRegressor().save("x"), "Call calibrate first"),
        (lambda: calibrated(score="residual"), "is for regression"),
        (lambda: calibrated(score="rasp"), "Did you mean raps"),
        (lambda: calibrated(alpha=1.5), "alpha is 1.5"),
        (lambda: calibrated(method="ncp", k=0), "k is 0"),
        (lambda: calibrated(method="ncp", k=9, radius=1), "choose with method.weighting"),
        (lambda: ConformalRegressor(score="aps").calibrate(LABELS, LABELS), "for classification"),
        (lambda: ConformalRegressor(score="density").calibrate(LABELS, LABELS), "distribution"),
        (lambda: ConformalRegressor("classwise").calibrate(LABELS, LABELS), "for classification"),
        (lambda: ConformalRegressor("naive").calibrate(LABELS, LABELS), "own interval"),
        (lambda: ConformalRegressor().calibrate(LABELS, LOGITS), r"y has shape \(2000, 5\)"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(CardcpError, match=message):
        action()


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["cp", "ncp", "classwise"])
def test_tensors_on_a_gpu_stay_there(method):
    logits, labels, new = (torch.tensor(a, device="cuda") for a in (LOGITS, LABELS, NEW))
    sets = ConformalClassifier(method, k=50).calibrate(logits, labels)
    assert all(tensor.is_cuda for tensor in sets._calibrated.state.values())
    assert covers(sets.predict_set(new), NEW_LABELS) == pytest.approx(0.9, abs=0.03)
