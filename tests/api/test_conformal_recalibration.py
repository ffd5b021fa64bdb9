"""Recalibration from neighbours, and p-values."""

import numpy as np
import pytest

from cardcp import CardcpError, ConformalClassifier, load


def rows(n, seed=0, bias=2.0, classes=6):
    """Logits that are overconfident and biased, or right if `bias` is 0."""
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(n, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return (2 * (logits + bias * np.linspace(-1, 1, classes) * 2) if bias else logits), labels


def covered(sets, labels):
    return sets[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("score", ["lac", "aps", "raps", "saps"])
@pytest.mark.parametrize("method", ["cp", "ncp", "online"])
def test_a_biased_classifier_gets_smaller_sets(method, score, tmp_path):
    (logits, labels), known = rows(2000, 1), rows(2000)
    plain = ConformalClassifier(method, score).calibrate(*known).predict_set(logits)
    made = ConformalClassifier(method, score, recalibration="neighbours").calibrate(*known)
    sets = made.predict_set(logits)
    assert sets.sum() < 0.8 * plain.sum() and covered(sets, labels) > 0.86
    made.save(tmp_path / "saved")
    assert (load(tmp_path / "saved").predict_set(logits) == sets).all()
    assert all((made.predict_set(logits[[i]]) == sets[i]).all() for i in range(5))
    assert made.predict_set(logits[:0]).shape == (0, 6)


@pytest.mark.parametrize("method", ["classwise", "naive"])
def test_features_tell_what_the_logits_do_not(method):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=3000)
    features = np.c_[1e4 * (5 * labels + random.normal(size=3000)), np.ones(3000)]
    logits = random.normal(size=3000)
    made = ConformalClassifier(method, "lac", classes=[0, 1], recalibration="neighbours")
    made.calibrate(logits[:2000], labels[:2000], features[:2000])
    sets = made.predict_set(logits[2000:], features[2000:])
    assert sets.sum(1).mean() < 1.1 and covered(sets, labels[2000:]) > 0.9


def test_coverage_is_exact_over_splits():
    shares = []
    for seed in range(60):
        made = ConformalClassifier(score="lac", random_state=seed, recalibration="neighbours")
        logits, labels = rows(300, 100 + seed)
        shares.append(covered(made.calibrate(*rows(298, seed)).predict_set(logits), labels))
        assert made.fitted_["score"]["recalibration"] == "neighbours"
    assert abs(np.mean(shares) - 0.9) < 3 * np.std(shares) / 60**0.5


@pytest.mark.parametrize(("n", "bias"), [(3000, 0), (150, 2)])
def test_it_gives_way_to_the_temperature(n, bias):
    made = ConformalClassifier(recalibration="neighbours").calibrate(*rows(n, bias=bias))
    assert made.fitted_["score"]["recalibration"] == "temperature"
    assert made.fitted_["n_level"] == min(n, 1000)


def test_p_values_count_the_scores_that_are_as_large():
    p = np.array([0.95, 0.9, 0.8, 0.6])
    made = ConformalClassifier(score="lac", alpha=0.25, empty="allow", classes=[0, 1])
    made.calibrate(np.c_[p, 1 - p], [0] * 4)
    found = made.p_values([[0.85, 0.15], [0.01, 0.99]])
    assert found == pytest.approx(np.array([[3, 1], [1, 5]]) / 5)


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, ""),
        ({"recalibration": "neighbours"}, "by weights"),
        ({"method": "classwise"}, ""),
        ({"method": "ncp", "k": 60}, ""),
        ({"method": "ncp", "k": 60}, "by weights"),
        ({"method": "ncp", "k": 60, "exact": False}, "by"),
    ],
)
def test_a_set_is_the_classes_whose_p_value_exceeds_alpha(settings, context, tmp_path):
    (logits, labels), (new, _) = rows(800), rows(800, 1)
    extra = {"by": np.arange(800) % 3, "weights": np.linspace(0.5, 2, 800)}
    extra = {name: extra[name] for name in context.split()}
    ConformalClassifier(**settings).calibrate(logits, labels, **extra).save(tmp_path / "saved")
    made = load(tmp_path / "saved")
    assert ((made.p_values(new, **extra) > 0.1) == made.predict_set(new, **extra)).all()


def test_what_has_no_meaning_is_refused():
    with pytest.raises(CardcpError, match="p-values"):
        ConformalClassifier("naive").calibrate(*rows(50)).p_values(rows(5)[0])
    with pytest.raises(CardcpError, match="Did you mean neighbours"):
        ConformalClassifier(recalibration="neighbors").calibrate(*rows(50))
