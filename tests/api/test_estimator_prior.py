"""Any scikit-learn estimator as f_φ."""

import os

import numpy as np
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

from cardcp import CARDClassifier, CardcpError, CARDRegressor, load

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.1, 1, (1500, 2))
Y = 5 * X[:, 0] + X[:, 1] * RANDOM.normal(size=1500)


class Average(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.mean_ = float(y.mean())
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_)


def test_card_learns_from_out_of_fold_errors():
    """One neighbour has no error on its own training rows."""
    model = CARDRegressor(prior=KNeighborsRegressor(1), diffusion_epochs=20).fit(X[:900], Y[:900])
    lower, upper = model.predict_quantiles(X[900:], [0.05, 0.95]).T
    assert 0.87 < ((lower <= Y[900:]) & (upper >= Y[900:])).mean() < 0.98
    assert (upper - lower)[X[900:, 1] > 0.8].mean() > 2 * (upper - lower)[X[900:, 1] < 0.3].mean()


@pytest.mark.parametrize(
    ("cls", "prior", "y"),
    [
        (CARDRegressor, LGBMRegressor(n_estimators=30, verbose=-1, n_jobs=1), Y),
        (CARDRegressor, CatBoostRegressor(20, verbose=0, allow_writing_files=False), Y),
        (CARDRegressor, HistGradientBoostingRegressor(max_iter=30), Y),
        (CARDRegressor, Ridge(), np.c_[Y, X[:, 1]]),
        (CARDClassifier, LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1), Y > 3),
        (CARDClassifier, RandomForestClassifier(9), np.where(np.arange(1500), Y > 3, 2)),
        (CARDClassifier, LinearSVC(), np.digitize(Y, [2, 4])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_it_predicts_and_opens_with_no_class_given(cls, prior, y, tmp_path):
    model = cls(prior=prior, diffusion_epochs=2, settings={"n_samples": 20}).fit(X[:600], y[:600])
    assert model.score(X[600:700], y[600:700]) > 0.65
    model.save(tmp_path / "saved")
    assert np.array_equal(load(tmp_path / "saved").predict(X[:9]), model.predict(X[:9]))


@pytest.mark.parametrize("own", ["class", "function"])
def test_a_file_that_holds_other_code_opens_only_with_that_code_given(tmp_path, own):
    function = make_pipeline(FunctionTransformer(inverse_func=os.path.basename), Ridge())
    prior = Average() if own == "class" else function
    CARDRegressor(model="prior", prior=prior).fit(X[:99], Y[:99]).save(tmp_path / "saved")
    with pytest.raises(CardcpError, match=r"(Average|basename), which could run code"):
        load(tmp_path / "saved")
    assert load(tmp_path / "saved", prior_class=prior).predict(X[:2]).shape == (2,)


def test_the_wrong_kind_is_refused():
    with pytest.raises(CardcpError, match="Give a scikit-learn classifier"):
        CARDClassifier(prior=Ridge()).fit(X[:99], Y[:99] > 3)


def test_several_labels_are_refused():
    x = np.random.default_rng(0).normal(size=(60, 3))
    with pytest.raises(CardcpError, match="one class a row"):
        CARDClassifier(prior=LogisticRegression()).fit(x, (x > 0).astype(int))
