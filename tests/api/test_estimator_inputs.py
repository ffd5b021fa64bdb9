"""How CARDRegressor and CARDClassifier read the frames, rows and arrays that they are given."""

import json

import numpy as np
import pandas as pd
import pytest

from cardcp import CARDClassifier, CardcpError, CardcpWarning, CARDRegressor, load
from cardcp.estimators.inputs import as_images

SMALL = {"model.prior.members": 2, "model.prior.tiles": False}
QUICK = {"model": "prior", "prior_epochs": 3, "settings": SMALL}
X = np.random.default_rng(0).normal(size=(120, 3))
Y = X[:, :2] * [1, 100] + [0, 1000]
LABELS = {
    "text": ["a", "b", "c"],
    "default": [0, 1, 2],
    "shuffled": [2, 0, 1],
    "years": [2019, 2020, 2021],
    "tuples": [("a", 1), ("a", 2), ("b", 1)],
    "levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "padded": ["y ", "y", " y"],
    "mixed": ["a", 7, 0.5],
    "dates": pd.date_range("2020", periods=3),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_columns_are_matched_by_name_whatever_its_type(labels, tmp_path):
    x, y = pd.DataFrame(X, columns=labels), pd.DataFrame(Y, columns=labels[:2])
    model = CARDRegressor(**QUICK).fit(x[:60], y[:60]).calibrate(x[60:], y[60:])
    mean, ends = model.predict(x), model.predict_interval(x)
    model.save(tmp_path / "saved")
    for each in (model, load(tmp_path / "saved")):
        each.calibrate(x[60:].iloc[::-1, ::-1], y[60:].iloc[::-1, ::-1])
        np.testing.assert_allclose(each.predict_interval(x.iloc[:, [1, 2, 0]]), ends)
        np.testing.assert_allclose(each.predict(X), mean)
        row = x.iloc[5, ::-1]
        for form in (row, row.to_dict(), [row.to_dict()], x[5:6].to_dict("list")):
            np.testing.assert_allclose(each.predict(form), mean[5:6])
        assert each.covers(row, y.iloc[5, ::-1]) == model.covers(X, Y)[5]


def test_names_that_match_in_part_are_refused_and_others_warned_of():
    x, y = pd.DataFrame(X, columns=[10, 20, 30]), pd.DataFrame(Y, columns=["u", "v"])
    model = CARDRegressor(**QUICK).fit(x[:60], y[:60])
    with pytest.raises(CardcpError, match="X has no column '10'"):
        model.predict(x.set_axis([20, 30, 40], axis=1))
    with pytest.raises(CardcpError, match="y has no column 'u'"):
        model.calibrate(x[60:], y[60:].set_axis(["v", "w"], axis=1))
    with pytest.raises(CardcpError, match="several columns of one name"):
        model.predict(x.iloc[:, [0, 1, 2, 0]])
    with pytest.warns(CardcpWarning, match="by position"):
        model.calibrate(x[60:], y[60:].set_axis(["p", "q"], axis=1))
    assert np.array_equal(model.predict(pd.DataFrame(X)), model.predict(x))


def test_a_format_1_estimator_without_names_still_goes_by_position(tmp_path):
    x = pd.DataFrame(X, columns=[2, 0, 1])
    model = CARDRegressor(**QUICK).fit(X, Y)
    model.save(tmp_path / "saved")
    path = tmp_path / "saved/estimator.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({key: stored[key] for key in stored if "labels" not in key}))
    with pytest.warns(CardcpWarning, match="no calibration"):
        assert np.array_equal(load(tmp_path / "saved").predict(x), model.predict(X))


def test_an_input_may_have_the_unnamed_targets_name():
    x = pd.DataFrame(X, columns=["y ", "y (target)", ""])
    assert CARDRegressor(**QUICK).fit(x, Y[:, 0]).predict(x).shape == (120,)
    assert CARDClassifier(**QUICK).fit(x, Y[:, 0] > 0).predict(x).dtype == bool


def test_masked_cells_are_missing():
    gaps = np.random.default_rng(1).random(X.shape) < 0.1
    masked, plain = np.ma.array(np.where(gaps, -999, X), mask=gaps), np.where(gaps, np.nan, X)
    model = CARDRegressor(**QUICK).fit(masked, Y)
    expected = CARDRegressor(**QUICK).fit(plain, Y).predict(plain)
    assert np.array_equal(model.predict(masked), expected)
    assert np.array_equal(model.predict(list(masked)), expected)
    assert np.array_equal(model.predict(masked.astype(int)), model.predict(np.trunc(plain)))
    for face in (CARDRegressor, CARDClassifier):
        with pytest.raises(ValueError, match="y contains NaN"):
            face(**QUICK).fit(X, masked[:, 0].astype(int))


def test_strides_do_not_matter():
    model = CARDRegressor(**QUICK).fit(X[59::-1, ::-1], Y[59::-1, ::-1])
    x, y = X[:59:-1, ::-1], Y[:59:-1, ::-1]
    ends = model.calibrate(x.copy(), y.copy()).predict_interval(x.copy())
    assert np.array_equal(model.calibrate(x, y).predict_interval(x), ends)
    assert model.covers(x[:1], y[:1]) == model.covers(np.asfortranarray(x), y)[0]


@pytest.mark.parametrize(
    ("labels", "declared"),
    [(None, 1), (None, "x1"), ([5, 1, 9], 1), ([5, 7, 9], "x1"), (["a", "b ", "b"], "b ")],
)
def test_a_declared_category_is_one(labels, declared, tmp_path):
    codes = np.c_[np.arange(120), 2**40 + np.arange(120) % 4, np.arange(120) % 7]
    x = codes if labels is None else pd.DataFrame(codes, columns=labels)
    CARDRegressor(**QUICK, categorical=[declared]).fit(x, Y).save(tmp_path)
    stored = json.loads((tmp_path / "model/model.json").read_text())
    first, second, third = stored["preprocessing"]["features"]
    assert (first["kind"], len(second["levels"]), third["kind"]) == ("number", 4, "number")
    with pytest.raises(CardcpError, match="categorical names 'q'"):
        CARDRegressor(**QUICK, categorical=["q"]).fit(x, Y)


def test_a_huge_y_works_up_to_a_stated_limit():
    def ends(scale):
        model = CARDRegressor(**QUICK).fit(X[:60], Y[:60, 0] * scale)
        return model.calibrate(X[60:], Y[60:, 0] * scale).predict_interval(X) / scale

    np.testing.assert_allclose(ends(1e149), ends(1), atol=1e-3)
    with pytest.raises(CardcpError, match=r"the limit is 1e\+150"):
        ends(1e200)


def test_an_empty_list_of_images_is_named():
    with pytest.raises(CardcpError, match="reads images"):
        as_images([])
