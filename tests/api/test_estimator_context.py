"""The estimators' segments, weights, updates and CV+."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsRegressor

from cardcp import (
    CARDClassifier,
    CardcpError,
    CardcpWarning,
    CARDRegressor,
    ConformalRegressor,
    load,
)

QUICK = {"model": "prior", "prior_epochs": 10, "settings": {"model.prior.members": 2}}


def table(n, seed, mean=0.0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"x": random.normal(mean, 1, n), "zone": random.integers(1, 4, n)})
    return X, X.x + X.zone * random.normal(size=n)


@pytest.fixture(scope="module")
def model():
    return CARDRegressor(**QUICK).fit(*table(200, 0))


@pytest.mark.parametrize("by", ["zone", "shop"])
def test_segments_and_weights_are_those_of_the_arrays(model, tmp_path, by):
    (X, y), (new, _) = table(400, 1), table(50, 2)
    X, new = (each.assign(shop=each.zone * 10, w=np.exp(each.x / 4)) for each in (X, new))
    bands = ConformalRegressor().calibrate(model.predict(X), y, by=X[by], weights=X.w)
    expected = bands.predict_interval(model.predict(new), by=new[by], weights=new.w)
    model.calibrate(X, y, by=by, weights="w").save(tmp_path)
    respelled = new.astype({by: float}).astype({by: str}).iloc[:, ::-1]
    assert load(tmp_path).predict_interval(respelled) == pytest.approx(expected)
    with pytest.raises(CardcpError, match="needs the column 'w'"):
        model.predict_interval(new.drop(columns="w"))
    with pytest.warns(CardcpWarning, match="'7' has 0"):
        assert np.isinf(model.predict_interval(new.assign(**{by: 7}))).all()


def test_shift_and_update(model, tmp_path):
    (X, y), (new, later) = table(400, 1), table(400, 2, mean=0.7)
    model.calibrate(X, y, shift=new).save(tmp_path)
    assert 100 < model.fitted_["effective_rows"] < 350  # the true ratio leaves 245
    assert load(tmp_path).predict_interval(new) == pytest.approx(model.predict_interval(new))
    with pytest.raises(CardcpError, match="Only method=online"):
        model.update(new, later)
    with pytest.raises(CardcpError, match="must name a column"):
        model.calibrate(X, y, by=X.zone)
    model.calibrate(X, y, method="online").update(new, later + 20, 7).save(tmp_path)
    with pytest.warns(CardcpWarning, match="given before"):
        again = load(tmp_path).update(new, later + 20, batch="7")
    assert again.fitted_["n_updated"] == 400 and again.covers(X, y + 20).mean() > 0.85


def test_cv_plus_does_not_learn_a_held_out_row_from_its_level(tmp_path):
    random = np.random.default_rng(0)
    X, y = pd.DataFrame({"code": np.arange(700) // 5}), random.normal(size=140).repeat(5)
    X, y = X.assign(x=random.normal(size=700)), y + random.normal(size=700)
    model = CARDRegressor(categorical=["code"], **QUICK).fit_calibrate(X[:300], y[:300], folds=3)
    model.save(tmp_path)
    assert load(tmp_path).predict_interval(X[:9]) == pytest.approx(model.predict_interval(X[:9]))
    assert model.fitted_["n_level"] == 300
    whole, *folds = (
        json.loads(path.read_text())["preprocessing"]["features"][0]["effects"]
        for path in [tmp_path / "model/model.json", *tmp_path.glob("calibration/**/model.json")]
    )
    assert len(folds) == 3 and all(np.not_equal(fold, whole).sum() > 50 for fold in folds)


def test_cv_plus_sets():
    X, y = table(1150, 0)
    labels = np.digitize(y, [-1, 1])
    model = CARDClassifier(**QUICK).fit_calibrate(X[:150], labels[:150], alpha=0.3, folds=2)
    assert model.covers(X[150:], labels[150:]).mean() == pytest.approx(0.7, abs=0.1)
    assert model.predict_set(X).any(1).all()
    with pytest.raises(CardcpError, match="fit_calibrate"):
        model.calibrate(X, labels, method="cv_plus")


def test_cv_plus_keeps_groups_whole():
    """Rows of a group are copies, which a model that had seen the group would get exactly."""
    random = np.random.default_rng(0)
    X, y = random.normal(size=(60, 2)).repeat(4, 0), random.normal(size=60).repeat(4)
    model = CARDRegressor(model="prior", prior=KNeighborsRegressor(1))
    leaky, whole = (
        np.diff(model.fit_calibrate(X, y, folds=3, groups=groups).predict_interval(X + 0.3)).mean()
        for groups in (None, np.arange(60).repeat(4))
    )
    assert leaky < 0.7 * whole and whole > 3
