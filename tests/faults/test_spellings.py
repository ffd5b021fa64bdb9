"""A word in another case, spacing or Unicode form is the same word, where only one can be meant."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cardcp import CARDClassifier, CardcpError, CARDRegressor, ConformalClassifier

RANDOM = np.random.default_rng(0)
PLACES = RANDOM.integers(0, 3, 300)
X = pd.DataFrame(
    {"région": np.array(["north", "south side", "forêt"])[PLACES], "x": RANDOM.normal(size=300)}
)
Y = 5.0 * PLACES + X["x"].to_numpy()
RESPELL = [
    str.upper,
    str.title,
    lambda text: f" {text}\u00a0".replace(" ", "  "),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("o", "ｏ"),
]


def fit(x, y=Y, epochs=2):
    settings = {"model.prior.tiles": False}
    return CARDRegressor(model="prior", prior_epochs=epochs, settings=settings).fit(x, y)


def mixed(column, respell=str.title):
    return column.where(np.arange(len(column)) % 3 > 0, column.map(respell))


@pytest.fixture(scope="module")
def model():
    return fit(X[:150], Y[:150]).calibrate(X[150:], Y[150:], by="région")


@given(st.lists(st.sampled_from(RESPELL), min_size=1, max_size=3))
def test_levels_segments_and_columns_are_found(model, changes):
    new = X[:30]
    for change in changes:
        new = new.assign(région=mixed(new["région"], change))
    for change in changes:
        new = new.rename(columns=change)
    np.testing.assert_array_equal(model.predict_interval(new), model.predict_interval(X[:30]))


def test_mixed_spellings_in_training_give_the_clean_model():
    model = fit(X.assign(région=mixed(X["région"])))
    np.testing.assert_array_equal(model.predict(X), fit(X).predict(X))


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["polish", "Polish", "POLISH"]])
def test_spellings_that_mean_different_things_stay_apart(levels):
    x = X.assign(région=np.array(levels)[PLACES])
    assert np.abs(fit(x, epochs=60).predict(x) - Y).mean() < 0.5


def test_a_column_is_never_taken_for_two_or_chosen_from_two():
    both = pd.DataFrame({"t": X["x"], "T": X["x"] ** 2})
    model = fit(both)
    np.testing.assert_array_equal(model.predict(both[["T", "t"]]), model.predict(both))
    with pytest.raises(CardcpError, match="no column 'T'"):
        model.predict(both[["t"]])
    with pytest.raises(CardcpError, match="several columns"):
        fit(X[["x"]]).predict(both.set_axis(["X", "x "], axis=1))


def test_segments_that_are_no_input_are_merged_and_found():
    model = fit(X[["x"]][:150], Y[:150])
    model.calibrate(X.assign(région=mixed(X["région"]))[150:], Y[150:], by="RÉGION")
    assert set(model.fitted_["segments"]) == set(X["région"])
    loud = X.assign(région=X["région"].str.upper())
    np.testing.assert_array_equal(model.predict_interval(loud), model.predict_interval(X))


def test_class_labels_are_found():
    x, y = X[["x"]], X["région"]
    model = CARDClassifier(model="prior", prior_epochs=2).fit(x[:150], y[:150])
    clean = model.calibrate(x[150:], y[150:]).predict_set(x)
    np.testing.assert_array_equal(model.calibrate(x[150:], mixed(y)[150:]).predict_set(x), clean)


def test_another_models_labels_and_segments_are_found():
    classes, by = ["north", "south side", "forêt"], pd.Series(["east", "west"] * 150)
    logits = np.eye(3)[PLACES] * 2 + np.random.default_rng(1).normal(size=(300, 3))
    clean = ConformalClassifier(classes=classes).calibrate(logits, X["région"], by=by)
    typed = ConformalClassifier(classes=classes).calibrate(logits, mixed(X["région"]), by=mixed(by))
    found = typed.predict_set(logits, by=by.str.upper())
    np.testing.assert_array_equal(found, clean.predict_set(logits, by=by))


@pytest.mark.parametrize("codes", [["3.1", "3.10", "3.9"], ["01", "1", "2"]])
def test_codes_from_python_stay_as_they_are_written(codes):
    y = np.array(codes)[PLACES]
    x = pd.DataFrame({"code": y})
    keys = {"categorical": ["code"], "settings": {"model.prior.trees": False}}
    model = CARDClassifier(model="prior", prior_epochs=40, **keys).fit(x, y)
    assert model.classes_.tolist() == codes and (model.predict(x) == y).all()
