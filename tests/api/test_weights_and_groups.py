import numpy as np
import pandas as pd
import pytest
import torch
from frames import prepared, rows_of, training_rows
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from cardcp import CARDClassifier, CardcpError, CardcpWarning, CARDRegressor
from cardcp.data.splits import Shares
from cardcp.folds import resampled

X = np.random.default_rng(0).normal(size=(200, 1)).repeat(2, 0)
Y = np.tile([0, 1], 200)
WEIGHTS = np.where(Y, 1.0, 81.01**0.5)  # about 9, and no counts
SHORT = {"prior_epochs": 10, "diffusion_epochs": 10}


@pytest.mark.parametrize("prior", ["auto", LinearRegression()], ids=["networks", "estimator"])
def test_nine_to_one_gives_a_mean_of_a_tenth(prior):
    model = CARDRegressor(prior=prior, prior_epochs=10).fit(X, Y, WEIGHTS)
    assert model.predict(X).mean() == pytest.approx(0.1, abs=0.03)
    assert (model.sample(X[:40], 100) > 0.5).mean() == pytest.approx(0.1, abs=0.04)


def test_f_alone_is_weighted_and_so_is_its_validation():
    model = CARDRegressor(model="prior").fit(X, Y, WEIGHTS)
    assert model.predict(X).mean() == pytest.approx(0.1, abs=0.03)
    assert model.validation_metrics_["validation_rmse"] == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("y", [Y, np.c_[1 - Y, Y]], ids=["classes", "labels"])
def test_nine_to_one_gives_a_probability_of_a_tenth(y):
    model = CARDClassifier(**SHORT).fit(X, y, WEIGHTS)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.1, abs=0.03)


def test_equal_weights_change_nothing():
    model = CARDRegressor(prior_epochs=1, diffusion_epochs=1)
    plain = model.fit(X, Y).predict(X)
    assert np.array_equal(model.fit(X, Y, np.full(400, 3)).predict(X), plain)


def test_a_row_of_no_weight_has_no_say():
    model, weights = CARDRegressor(model="prior", prior_epochs=1), WEIGHTS * (np.arange(400) > 49)
    clean = model.fit(X, Y, weights).predict(X)
    assert np.array_equal(model.fit(X, np.where(weights, Y, 70), weights).predict(X), clean)


def test_resampling_gives_each_row_its_due():
    weights = torch.rand(60, generator=torch.Generator().manual_seed(0)).double() ** 3
    rows = torch.arange(10, 60)
    counts = resampled(rows, weights).bincount(minlength=60)
    assert not counts[:10].any()
    assert (counts[10:] - 50 * weights[10:] / weights[10:].sum()).abs().max() < 1


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"sample_weight": -WEIGHTS}, "negative"),
        ({"sample_weight": np.r_[np.nan, WEIGHTS[1:]]}, "missing"),
        ({"sample_weight": WEIGHTS[1:]}, "one value for each"),
        ({"sample_weight": ["heavy"] * 400}, "numbers"),
        ({"sample_weight": 0 * WEIGHTS}, "zero in every row"),
        ({"sample_weight": Y}, "one class"),
        ({"groups": Y[1:]}, "one value for each"),
        ({"groups": [None, *range(399)]}, "missing"),
        ({"groups": Y}, "2 groups"),
    ],
)
def test_bad_weights_and_groups_are_refused(given, said):
    with pytest.raises(CardcpError, match=said):
        CARDClassifier().fit(X, Y, **given)


@pytest.mark.parametrize(
    "arguments",
    [
        {"model": "ensemble"},
        {"prior": KNeighborsRegressor()},
        {"settings": {"model.prior.neighbours": 8}},
    ],
)
def test_what_cannot_take_weights_refuses_them(arguments):
    with pytest.raises(CardcpError, match="weight"):
        CARDRegressor(**arguments).fit(X, Y, WEIGHTS)


@pytest.mark.parametrize("method", ["calibrate", "fit_calibrate"])
def test_calibration_says_where_sample_weights_belong(method):
    with pytest.raises(CardcpError, match=r"sample_weight.* fit\b"):
        getattr(CARDRegressor(), method)(X, Y, sample_weight=WEIGHTS)


def test_no_member_trains_on_its_held_out_rows_or_on_part_of_their_group():
    """The target is noise, which only a member that has seen a row or its copies can predict."""
    random, patient = np.random.default_rng(0), np.arange(400) % 50
    x, y = random.normal(size=(50, 8))[patient], random.normal(size=50)[patient]
    model = CARDRegressor(model="prior", prior_epochs=15)
    leaky, whole = (
        model.fit(x, y, groups=groups).validation_metrics_["validation_rmse"]
        for groups in (None, [f"p{i}" for i in patient])
    )
    assert leaky < 0.3 * y.std() and whole > 0.9 * y.std() and model.n_features_in_ == 8


def test_a_column_of_weights_is_no_input_and_moves_no_held_out_row():
    frame = pd.DataFrame({"x": X[:, 0], "y": Y + 0.5, "w": WEIGHTS * (np.arange(400) > 49)})
    plain, weighted = prepared(frame[["x", "y"]]), prepared(frame, weight="w")
    assert training_rows(weighted)[0].shape[1] == 1
    tested = [rows_of(data.test_dataloader())[0][:, 0] for data in (plain, weighted)]
    assert torch.stack(tested).corrcoef()[0, 1] == pytest.approx(1)  # each has its own scale


@pytest.mark.parametrize("stay", [3, 1000], ids=["visits", "panel"])
def test_test_rows_are_later_and_of_new_groups(stay):
    random = np.random.default_rng(0)
    groups = random.permutation(3000) % 100
    times = groups + stay * random.random(3000)
    with pytest.warns(CardcpWarning, match="left out"):
        train, calibration, test = Shares(0.2, 0.25, 0).by_group_and_time(groups, times)
    for earlier, later in (train, calibration), (calibration, test), (train, test):
        assert times[earlier].max() < times[later].min()
        assert not np.isin(groups[later], groups[earlier]).any()
    assert len(train) > (1750 if stay == 3 else 1000)
