"""Sparse data gives what its dense form gives. What holds no rows is refused with the remedy."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from cardcp import CARDClassifier, CardcpError, CARDRegressor

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 6)) * (RANDOM.random((120, 6)) < 0.3)
Y = X.sum(1) + RANDOM.normal(size=120)


def intervals(form):
    model = CARDRegressor(model="prior", prior_epochs=2, settings={"model.prior.tiles": False})
    model.fit(form(X[:60]), Y[:60])
    return model.calibrate(form(X[60:]), Y[60:]).predict_interval(form(X))


@pytest.mark.parametrize(
    "form",
    [
        sparse.csr_matrix,
        sparse.coo_array,
        sparse.dok_matrix,
        lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
        lambda x: torch.from_numpy(x).to_sparse(),
    ],
)
def test_sparse_rows_give_the_intervals_of_dense_ones(form):
    np.testing.assert_array_equal(intervals(form), intervals(np.asarray))


@pytest.mark.parametrize("encoder", [TfidfVectorizer(), OneHotEncoder()])
def test_a_pipeline_may_make_them(encoder):
    texts = np.array(["good film", "bad film", "good book", "bad book"] * 25)
    x, y = texts[:, None] if isinstance(encoder, OneHotEncoder) else texts, np.arange(100) % 2
    pipeline = make_pipeline(encoder, CARDClassifier(model="prior", prior_epochs=30))
    assert pipeline.fit(x, y).score(x, y) == 1


def test_too_many_cells_are_refused_before_they_are_filled_in():
    with pytest.raises(CardcpError, match=r"100,000,000 cells.*TruncatedSVD"):
        CARDRegressor().fit(sparse.eye(10**6, format="csr"), np.arange(1e6))


def test_a_lazy_frame_is_told_to_collect():
    lazy = type("LazyFrame", (), {})()  # Polars is no dependency
    model = CARDRegressor(model="prior", prior_epochs=1).fit(X, Y)
    for call in lambda: model.predict(lazy), lambda: model.fit(lazy, Y), lambda: model.fit(X, lazy):
        with pytest.raises(CardcpError, match=r"LazyFrame.*\.collect\(\)"):
            call()
