"""An estimator as f_φ gets a file's own columns, and its target in its own units."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cardcp

TABLE = "data=table", "data.path=all.csv", "data.target=price", "model=prior"


def named_columns():
    parts = (OneHotEncoder(), ["city", "new"]), (CountVectorizer(min_df=5), "note")
    return make_pipeline(make_column_transformer(*parts, ("passthrough", ["size"])), Ridge(0.01))


class Lookup(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        assert [*x] == ["id", "note", "city", "size", "new"]
        self.mean_ = float(np.mean(y - x["size"]))
        return self

    def predict(self, x):
        return x["size"] + self.mean_


@pytest.fixture
def table(call):
    random, n = np.random.default_rng(0), 300
    mood = random.choice(["good", "bad"], n)
    frame = pd.DataFrame(
        {
            "id": np.arange(n),
            "note": [f"a {word} one, with the number {row}" for row, word in enumerate(mood)],
            "city": random.choice(["Oslo", "Rome", "Bern"], n),
            "size": random.uniform(100, 200, n).round(2),
            "new": random.random(n) < 0.5,
        }
    )
    signal = frame["size"] + 30 * (frame.city == "Rome") + 20 * (mood == "good") + 9 * frame.new
    frame.insert(2, "price", (signal + random.normal(size=n)).round(3))
    frame[:200].to_csv("all.csv", index=False)
    frame[200:][frame.columns[::-1]].to_csv("new.csv", index=False)
    return frame


def rmse(run):
    return json.loads(Path(run, "metrics.json").read_text())["rmse"]


def test_a_pipeline_names_the_files_columns_in_every_command(call, table):
    prior = f"prior._target_={__name__}.named_columns"
    call("train", *TABLE, prior, "run=a").ok()
    assert rmse("a") < 1.5
    call("evaluate", "run=a").ok()
    call("calibrate", "run=a", prior, "method=cv_plus", "method.folds=2", "name=plus").ok()
    call("calibrate", "run=a", "input=new.csv").ok()
    call("predict", "run=a", "input=new.csv", "calibration=plus").ok()
    found = pd.read_csv("predictions.csv")
    assert (found["mean"] - table.price[200:].to_numpy()).abs().max() < 4
    assert (found.upper - found.lower).mean() < 5
    np.testing.assert_allclose(cardcp.load("a").predict(table[200:]), found["mean"], rtol=1e-5)
    table[:0].to_csv("empty.csv", index=False)
    call("predict", "run=a", "input=empty.csv", "output=none.csv").ok()
    assert pd.read_csv("none.csv").empty


def test_a_class_of_the_users_gets_every_column_in_order(call, table):
    call("train", *TABLE, f"prior._target_={__name__}.Lookup", "run=a").ok()
    assert rmse("a") < 25


@pytest.mark.parametrize("ignored", ["[]", "[city,new]"])
def test_a_librarys_estimator_needs_no_identifier(call, table, ignored):
    prior = "prior._target_=sklearn.linear_model.GammaRegressor"
    call("train", *TABLE, prior, "+prior.alpha=0", f"data.ignore={ignored}", "run=a").ok()
    assert rmse("a") < 25
    call("calibrate", "run=a", "alpha=0.2").ok()
    call("train", *TABLE, "model.prior.from=a", f"data.ignore={ignored}", "run=b").ok()
    assert rmse("b") == pytest.approx(rmse("a"))
    table.drop(columns=["id", "note"]).to_csv("few.csv", index=False)
    call("predict", "run=a", "input=few.csv").ok()
    found = cardcp.load("a").predict(table.drop(columns=["id", "note"]))
    np.testing.assert_allclose(found, pd.read_csv("predictions.csv")["mean"], rtol=1e-5)


def test_a_model_from_python_predicts_a_file(call, table):
    x = table.drop(columns="price")
    model = cardcp.CARDRegressor(model="prior", prior=named_columns()).fit(
        x[:200], table.price[:200]
    )
    model.save("saved")
    call("predict", "run=saved", "input=new.csv").ok()
    found = pd.read_csv("predictions.csv")["mean"]
    np.testing.assert_allclose(found, model.predict(x[200:]), rtol=1e-5)
