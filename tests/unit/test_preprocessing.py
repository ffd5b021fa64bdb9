"""Columns, targets, splits and units, against known answers."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from frames import prepared, training_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cardcp.conformal.temperature import fit_blend
from cardcp.data.columns import Category, Date, Number
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.splits import Shares
from cardcp.data.target_columns import TargetColumn
from cardcp.data.targets import find_classes
from cardcp.distributions.quantiles import QuantileFunction, trace
from cardcp.distributions.spline import MonotoneSpline
from cardcp.distributions.units import Decoded
from cardcp.errors import CardcpError
from cardcp.folds import Folds
from cardcp.targets import Regression

RANDOM = np.random.default_rng(0)


def test_an_outlier_does_not_flatten_the_other_rows():
    values = torch.from_numpy(np.append(RANDOM.normal(size=999), 1e12))
    assert Number.fit("x", values, robust=True).encode(values)[:-1].std() > 0.5
    assert Number.fit("x", values[:-1], robust=True).knee == 0


def test_gaps_get_an_input_of_their_own():
    values = torch.tensor([1, 3, torch.nan]).double()
    assert Number.fit("x", values, True).encode(values).tolist() == [[-1, 0], [1, 0], [0, 1]]


def test_dates_keep_their_weekday_and_hold_their_trend():
    column = Date.fit("d", torch.arange(100.0).double())
    inside, later = column.encode(torch.tensor([99.5, 99.5 + 700]).double())
    assert column.periods == [7] and torch.allclose(inside, later)


@pytest.mark.parametrize(
    ("values", "bounds"),
    [
        (RANDOM.normal(size=500), (None, None)),
        (RANDOM.lognormal(size=500), (0, None)),
        (RANDOM.random(500), (0, 1)),
        (RANDOM.normal(size=500).clip(max=1), (None, 1)),
    ],
)
def test_natural_bounds_are_found(values, bounds):
    (target,) = prepared(pd.DataFrame({"x": 1, "y": values})).preprocessing.targets
    assert (target.low, target.high) == bounds


def test_many_levels_tell_their_effect_without_leaking_the_target():
    level, noise = RANDOM.integers(0, 250, 3000), RANDOM.normal(size=3000)
    for effect, low, high in ((0, -0.1, 0.1), (3, 0.85, 1)):
        y = effect * RANDOM.normal(size=500)[level] + noise
        data = prepared(pd.DataFrame({"c": level, "y": y}), categorical=["c"])
        assert data.preprocessing.inputs == 25 + data.preprocessing.features[0].marks
        inputs, targets = training_rows(data)
        assert low < np.corrcoef(inputs[:, -1], targets[:, 0])[0, 1] < high


def test_held_out_rows_do_not_shape_the_preprocessing(houses):
    frame, held_out = (
        houses(),
        np.concatenate(
            Shares(0.1, 0.2, 0).at_random(np.random.default_rng(0).permutation(300))[1:]
        ),
    )
    before = prepared(frame, "price")
    frame.loc[held_out, ["area", "price", "kind"]] = 1e9, -5, "yurt"
    assert prepared(frame, "price").preprocessing == before.preprocessing
    stored = json.loads(json.dumps(asdict(before.preprocessing)))
    assert Preprocessing.restored(stored) == before.preprocessing
    assert prepared(houses(), "price", split=1).fingerprint == before.fingerprint


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ([0, 1] * 20, [0, 1]),
        ([*range(10)] * 9, [*range(10)]),
        ([1] * 20 + [2] * 20 + [3], [1, 2, 3]),
        (RANDOM.poisson(3, 2000), None),
        (range(18), None),
        ([0.5, 1.5] * 20, None),
        ([4] * 20, None),
    ],
)
def test_the_task_is_told_from_the_target(values, classes):
    assert find_classes(pd.DataFrame({"y": values}, dtype=float), "auto") == classes


def test_too_many_classes_are_refused():
    with pytest.raises(CardcpError, match="at most 1,000 classes"):
        find_classes(pd.DataFrame({"y": np.arange(1001.0)}), "classification")


@given(st.lists(st.integers(1, 9), min_size=20, max_size=60), st.integers(0, 99))
def test_groups_stay_whole_and_time_runs_forward(sizes, split):
    groups, shares = np.repeat(np.arange(len(sizes)), sizes), Shares(0.1, 0.2, split)
    parts = shares.by_group(groups)
    assert sorted(np.concatenate(parts)) == list(range(len(groups)))
    assert sum(len(set(groups[part])) for part in parts) == len(sizes)
    folds = Folds.cross(torch.from_numpy(groups), 8, 2, split)
    assert (folds.held_out.sum(0) == 2).all()
    assert all(not set(groups[mask]) & set(groups[~mask]) for mask in folds.held_out.numpy())
    times = np.random.default_rng(split).random(len(groups))
    train, calibration, test = (times[part] for part in shares.by_time(times))
    assert train.max() < calibration.min() and calibration.max() < test.min()


def test_a_normal_in_drawn_in_units_decodes_to_johnsons_distribution():
    units = Preprocessing([], [TargetColumn("y", centre=5, knee=2, mean=0.3, scale=0.8)]).units
    one = torch.ones(1, 1).double()
    normal = QuantileFunction(
        MonotoneSpline(*trace(lambda _, z: z, 1)), 0 * one, one, one[0].long(), 9
    )
    ours, truth = Decoded(normal, units), stats.johnsonsu(-0.3 / 0.8, 1 / 0.8, 5, 2)
    levels = torch.tensor([0.01, 0.5, 0.9]).double()
    assert ours.quantiles(levels).flatten().tolist() == pytest.approx(truth.ppf(levels), rel=1e-6)
    assert ours.mean.item() == pytest.approx(truth.mean(), rel=1e-4)
    assert ours.log_prob(9 * one).item() == pytest.approx(truth.logpdf(9), rel=1e-6)
    edges, density = ours.histogram
    assert (density * edges.diff()).sum().item() == pytest.approx(1, abs=1e-3)


def test_a_second_opinion_counts_only_if_it_helps():
    generator = torch.Generator().manual_seed(0)
    f, g, noise = torch.randn(3, 4000, 5, generator=generator)
    for weight in (0.0, 0.7):
        y = torch.multinomial((f + weight * g).softmax(1), 1, generator=generator)[:, 0]
        assert fit_blend(f, [g], y) == pytest.approx([1, weight], abs=0.07 * bool(weight))
    assert fit_blend(f[:99], [g[:99]], y[:99]) == [1, 0] and fit_blend(f, [noise], y)[1] < 0.05


def test_a_groups_own_targets_never_reach_its_inputs():
    groups = torch.arange(600) // 10
    frame = pd.DataFrame({"site": pd.Categorical(groups.numpy().astype(str))})
    y = torch.randn(60, 1, generator=torch.Generator().manual_seed(0)).double()[groups]
    preprocessing = Preprocessing.fit(frame, y, ["y"], Regression(), robust=True)
    x = preprocessing.parse(frame)
    assert torch.stack([preprocessing.encode_x(x, y)[:, -1], y[:, 0]]).corrcoef()[0, 1] > 0.9
    assert not preprocessing.encode_x(x, y, groups)[:, -1].any()


def test_bits_are_read_as_bools():
    frame = pd.DataFrame({"garden": pd.Categorical(["true", "true", "false"] * 5)})
    preprocessing = Preprocessing.fit(
        frame, torch.eye(15)[:, :1].double(), ["y"], Regression(), True
    )
    assert preprocessing.parse(pd.DataFrame({"garden": ["0", "1"]})).tolist() == [[1], [0]]


def test_inputs_keep_their_columns_order_among_gaps_and_categories():
    features = [
        Number("a", centre=1, scale=2, gaps=True),
        Category("b", ["u", "v"], [0.5, 0.5], []),
        Number("c", knee=2),
        Number("d", unused="constant", gaps=True),
    ]
    x = torch.tensor([[5, 1, 2, 7], [torch.nan, 0, torch.nan, torch.nan]])
    expected = [[2, 0, 0, 1, np.arcsinh(1), 0, 0], [0, 1, 1, 0, 0, 0, 1]]
    np.testing.assert_allclose(Preprocessing(features, [Number("y")]).encode_x(x), expected, 1e-6)
