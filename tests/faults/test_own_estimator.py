"""An estimator as f_φ gets the user's own X and y."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMRegressor
from scipy.sparse import csr_matrix, issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, MultiTaskLasso, PoissonRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cardcp import CARDClassifier, CardcpError, CARDRegressor, load

N, RANDOM = 400, np.random.default_rng(0)
MOOD = RANDOM.choice(["good", "bad"], N)
X = pd.DataFrame(
    {
        "note": [f"a {mood} one, with the number {row}" for row, mood in enumerate(MOOD)],
        "city": RANDOM.choice(["Oslo", "Rome", "Bern"], N),
        "size [m]": RANDOM.uniform(100, 200, N),
        "age": RANDOM.integers(0, 50, N),
        "new": RANDOM.random(N) < 0.5,
    },
    index=RANDOM.permutation(N) + 7,
)
NUMBERS = X[["size [m]", "age"]]
Y = (X["size [m]"] + 30 * (X.city == "Rome") + 20 * (MOOD == "good")).to_numpy()
Y = Y + RANDOM.normal(size=N)
QUICK = {"diffusion_epochs": 3, "settings": {"n_samples": 20}}


class Recorder(RegressorMixin, BaseEstimator):
    seen = []  # noqa: RUF012

    def fit(self, x, y):
        self.seen.append((x, y))
        self.mean_ = float(y.mean())
        return self

    def predict(self, x):
        self.seen.append((x, None))
        return np.full(x.shape[0], self.mean_)


def by_columns(words, text, numbers, last=None):
    parts = (OneHotEncoder(), words), (CountVectorizer(min_df=5), text), (StandardScaler(), numbers)
    return make_pipeline(make_column_transformer(*parts), last or Ridge(0.01))


def alone(prior, **keys):
    return CARDRegressor(model="prior", prior=prior, **keys)


def rmse(model, x, y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


def test_it_sees_the_frame_and_the_target_as_they_were_given():
    Recorder.seen.clear()
    model = alone(Recorder()).fit_calibrate(X, Y, folds=2)
    model.predict_interval(X[X.columns[::-1]].assign(more=1))
    assert sum(y is not None for _, y in Recorder.seen) == 15
    for x, y in Recorder.seen:
        pd.testing.assert_frame_equal(x, X.loc[x.index])
        assert y is None or np.array_equal(y, pd.Series(Y, X.index)[x.index])


def test_a_series_stays_a_series():
    Recorder.seen.clear()
    alone(Recorder()).fit(X, y := pd.Series(Y, X.index, name="price"))
    x, seen = Recorder.seen[0]
    pd.testing.assert_series_equal(seen, y[x.index])


def test_an_array_stays_an_array():
    Recorder.seen.clear()
    given = NUMBERS.to_numpy(np.float32)
    alone(Recorder()).fit(given, Y).predict(given[:3])
    assert Recorder.seen[0][0].dtype == np.float32
    assert np.array_equal(Recorder.seen[-1][0], given[:3])


def test_a_sparse_matrix_stays_sparse():
    Recorder.seen.clear()
    given = csr_matrix(NUMBERS.to_numpy())
    alone(Recorder()).fit_calibrate(given, Y, folds=2).predict_interval(given[:3])
    assert all(issparse(x) for x, _ in Recorder.seen)
    assert alone(Ridge()).fit(given, Y).score(given, Y) > 0.6


@pytest.mark.parametrize(
    ("prior", "x"),
    [
        (by_columns(["city"], "note", ["size [m]"]), X),
        (by_columns([1], 0, [2]), X),
        (by_columns([1], 0, [2]), X.to_numpy()),
    ],
    ids=["names", "places", "array"],
)
def test_a_column_transformer_finds_its_columns(prior, x, tmp_path):
    model = CARDRegressor(prior=prior, **QUICK).fit(x[:250], Y[:250])
    model.calibrate(x[250:330], Y[250:330]).save(tmp_path / "saved")
    assert rmse(model, x[330:], Y[330:]) < 1.5
    for other in (load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(other.predict_interval(x[330:]), model.predict_interval(x[330:]))
    np.testing.assert_allclose(model.predict(X[:5].to_numpy()), model.predict(x[:5]))
    np.testing.assert_allclose(model.predict(X.iloc[0]), model.predict(x[:1]))


def test_a_column_that_is_not_there_is_named():
    with pytest.raises(CardcpError, match=r"The prior cannot be fitted.*column"):
        alone(by_columns(["town"], "note", ["age"])).fit(X, Y)
    with pytest.raises(CardcpError, match="'note'"):
        alone(by_columns(["city"], "note", ["age"])).fit(X, Y).predict(X.drop(columns="note"))


@pytest.mark.parametrize("y", [Y, np.exp(Y / 15), np.c_[Y, -Y]], ids=["plain", "skewed", "two"])
def test_a_frozen_regressors_predictions_are_f(y):
    trees = RandomForestRegressor(10, random_state=0).fit(NUMBERS[:200], y[:200])
    model = alone(FrozenEstimator(trees)).fit(NUMBERS[200:], y[200:], np.arange(200) + 1)
    np.testing.assert_allclose(model.predict(NUMBERS), trees.predict(NUMBERS), rtol=1e-5)


def test_card_around_a_frozen_pipeline_is_as_good_as_it(tmp_path):
    frozen = FrozenEstimator(by_columns(["city"], "note", ["size [m]"]).fit(X[:150], Y[:150]))
    CARDRegressor(prior=frozen, **QUICK).fit(X[150:300], Y[150:300]).save(tmp_path / "saved")
    assert rmse(load(tmp_path / "saved"), X[300:], Y[300:]) < 1.5


def test_a_frozen_model_is_neither_refitted_nor_shared():
    cat = CatBoostRegressor(9, verbose=0, allow_writing_files=False)
    for own in (cat.fit(NUMBERS, Y), KNeighborsRegressor().fit(NUMBERS, Y)):
        expected = own.predict(NUMBERS)
        model = alone(make_pipeline(FrozenEstimator(own))).fit(NUMBERS, Y + 9)
        own.fit(NUMBERS, -Y)
        np.testing.assert_allclose(model.predict(NUMBERS), expected, rtol=1e-5)


def test_a_frozen_classifiers_probabilities_are_f():
    labels = np.array(["low", "mid", "high"])[np.digitize(Y, [150, 180])]
    own = make_pipeline(StandardScaler(), LogisticRegression(C=0.05)).fit(NUMBERS, labels)
    model = CARDClassifier(model="prior", prior=FrozenEstimator(own))
    found = model.fit(NUMBERS, labels).predict_proba(NUMBERS)
    np.testing.assert_allclose(found, own.predict_proba(NUMBERS), atol=1e-3)
    with pytest.raises(CardcpError, match="labels that the prior knows"):
        model.fit(NUMBERS, Y > 150)


@pytest.mark.parametrize(
    ("prior", "labels"),
    [
        (LogisticRegression(class_weight={"no": 1, "yes": 2}, max_iter=500), ["no", "yes"]),
        (CatBoostClassifier(20, verbose=0, allow_writing_files=False), [True, False]),
    ],
)
def test_classes_keep_their_labels(prior, labels):
    y = np.array(labels)[(X["size [m]"] > 150).to_numpy(int)]
    assert CARDClassifier(model="prior", prior=prior).fit(NUMBERS, y).score(NUMBERS, y) > 0.95


@pytest.mark.parametrize("words", [False, True])
def test_poisson_regression_on_counts(words):
    x = pd.DataFrame({"x": RANDOM.normal(size=N)})
    rate = np.exp(1 + 0.7 * x.x.to_numpy())
    x = x.assign(city=X.city.to_numpy()) if words else x
    model = CARDRegressor(prior=PoissonRegressor(alpha=0), **QUICK).fit(x, RANDOM.poisson(rate))
    assert np.median(np.abs(model.predict(x) / rate - 1)) < 0.15


@pytest.mark.parametrize(
    "prior",
    [
        make_pipeline(StandardScaler(), Ridge()),
        make_pipeline(StandardScaler(), make_pipeline(Ridge())),
        TransformedTargetRegressor(make_pipeline(Ridge()), transformer=StandardScaler()),
        GridSearchCV(make_pipeline(Ridge()), {"ridge__alpha": [1]}, cv=2),
    ],
    ids=["pipeline", "nested", "transformed", "search"],
)
@pytest.mark.filterwarnings("ignore:The scoring")
def test_weights_reach_the_last_step(prior):
    heavy = np.arange(N) % 2 == 0
    model = alone(prior).fit(NUMBERS, 10.0 * heavy + 0.5, np.where(heavy, 9, 1))
    assert model.predict(NUMBERS).mean() == pytest.approx(9.5, abs=0.3)


def test_weights_are_refused_where_the_last_step_takes_none():
    with pytest.raises(CardcpError, match="takes no sample_weight"):
        alone(make_pipeline(StandardScaler(), KNeighborsRegressor())).fit(NUMBERS, Y, 1 + X.age)


@pytest.mark.parametrize(
    "prior",
    [
        Ridge(),
        HistGradientBoostingRegressor(max_iter=40),
        LGBMRegressor(n_estimators=40, verbose=-1, n_jobs=1),
        "lightgbm",
        "catboost",
    ],
    ids=lambda prior: prior if isinstance(prior, str) else type(prior).__name__,
)
def test_one_that_reads_no_words_or_gaps_works_on_any_table(prior):
    x = X.assign(age=X.age.where(X.age > 3), day=pd.date_range("2020", periods=N))
    settings = {"prior.iterations": 40} if prior == "catboost" else None
    assert rmse(alone(prior, settings=settings).fit(x, Y), x.drop(columns="note"), Y) < 12


def test_one_that_reads_categories_gets_them(tmp_path):
    x = X[["city", "age"]].astype({"city": "category"})
    for prior in (
        HistGradientBoostingRegressor(max_iter=40, categorical_features=["city"]),
        LGBMRegressor(n_estimators=40, verbose=-1, n_jobs=1),
        CatBoostRegressor(40, verbose=0, allow_writing_files=False, cat_features=("city",)),
    ):
        alone(prior).fit(x, 30.0 * (x.city == "Rome") + x.age / 100).save(tmp_path / "saved")
        found = load(tmp_path / "saved").predict({"age": [9, 9], "city": ["Rome", "Oslo"]})
        np.testing.assert_allclose(found, [30, 0], atol=1.5)


def test_codes_that_are_declared_categories_are_not_read_as_numbers():
    x = pd.DataFrame({"zip": RANDOM.choice([10115, 20095, 80331], N)})
    y = 10.0 * (x.zip == 20095) + RANDOM.normal(size=N)
    assert rmse(alone(Ridge(), categorical=["zip"]).fit(x, y), x, y) < 1.2


@pytest.mark.parametrize("x", [NUMBERS, NUMBERS.to_numpy()], ids=["frame", "array"])
def test_a_gap_in_new_rows_alone_reads_as_the_mean(x):
    model, new = alone(Ridge()).fit(x, Y), np.array([[np.nan, 9], [NUMBERS.iloc[:, 0].mean(), 9]])
    assert np.ptp(model.predict(new)) < 1e-6
    assert np.isnan(new[0, 0])


def test_an_estimator_of_several_targets_gets_them_together():
    y = np.c_[Y, X.age]
    assert alone(MultiTaskLasso(0.01)).fit(NUMBERS, y).score(NUMBERS, y) > 0.8


def test_the_preset_takes_counts_under_a_poisson_loss():
    model = alone("lightgbm", settings={"prior.objective": "poisson", "prior.n_estimators": 100})
    assert model.fit(X, X.age).score(X, X.age) > 0.7


def test_lightgbm_has_one_thread_on_macos(monkeypatch):
    """A second OpenMP runtime crashes there, in its worker threads."""
    threads, fit = [], LGBMRegressor.fit

    def watched(self, x, y):
        threads.append(self.n_jobs)
        return fit(self, x, y)

    monkeypatch.setattr(LGBMRegressor, "fit", watched)
    monkeypatch.setattr("cardcp.models.boosting.sys", type(sys)("sys"))
    monkeypatch.setattr("cardcp.models.boosting.sys.platform", "darwin", raising=False)
    alone(make_pipeline(LGBMRegressor(n_estimators=2, verbose=-1))).fit(NUMBERS.to_numpy(), Y)
    assert threads == [1] * 5
