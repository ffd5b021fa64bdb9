"""`CARDForecaster`, through its public methods."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn

import cardcp
from cardcp import CardcpError, CardcpWarning, CARDForecaster
from cardcp.data.series.module import SeriesFrame

H = 6
SMALL = {"backbone.width": 16, "backbone.depth": 1, "model.prior.members": 2}
SMALL |= {"model.diffusion.width": 16, "denoiser.depth": 1, "n_samples": 40}
SMALL |= {"model.prior.batch_size": 16}


def tiny(horizon=H, settings=None, **arguments):
    arguments = {"prior_epochs": 1, "diffusion_epochs": 1} | arguments
    return CARDForecaster(horizon, settings=SMALL | (settings or {}), **arguments)


def long(values, times=None, **more):
    count, steps = values.shape
    times = np.arange(steps) if times is None else times
    frame = pd.DataFrame({"unique_id": np.repeat([f"s{i}" for i in range(count)], steps)})
    frame["ds"] = pd.Index(times)[np.tile(np.arange(steps), count)]
    return frame.assign(y=values.ravel(), **{name: each.ravel() for name, each in more.items()})


def walks(count, steps, seed=0):
    return 100 + np.random.default_rng(seed).normal(size=(count, steps)).cumsum(1)


def one(times):
    return pd.DataFrame({"ds": times, "y": walks(1, len(times))[0]})


WALKS = long(walks(60, 150))
EARLY = WALKS[WALKS.ds < 90]


@pytest.fixture(scope="module")
def model():
    more = {"n_samples": 100, "model.prior.batch_size": 64}
    return tiny(prior_epochs=6, diffusion_epochs=20, settings=more).fit(EARLY)


def test_paths_are_joint_as_a_random_walks_are(model):
    paths = model.sample(EARLY, 400)
    assert paths.shape == (60, 400, H)
    spread = partial(scipy.stats.iqr, axis=1, scale="normal")
    assert spread(paths).mean(0) == pytest.approx(np.arange(1, H + 1) ** 0.5, rel=0.25)
    assert spread(paths.sum(2)).mean() == pytest.approx(91**0.5, rel=0.2)  # 4.6 if independent


def test_each_kind_of_band_covers(model):
    steps, paths = (model.backtest(WALKS, 10, band) for band in ("step", "path"))
    assert len(steps) == 60 * 10 * H and (paths.upper > steps.upper).all()
    assert steps.groupby("step").covered.mean().between(0.84, 0.96).all()
    assert paths.groupby(["unique_id", "origin"]).covered.min().mean() == pytest.approx(
        0.9, abs=0.05
    )
    for name in ("sum", "max", "min"):
        held = []
        for origin in range(90, 150, 10):
            found = model.predict_summary(WALKS[WALKS.ds < origin], name)
            truth = (
                WALKS[WALKS.ds.between(origin, origin + H - 1)].groupby("unique_id", sort=False).y
            )
            held += [truth.agg(name).reset_index(drop=True).between(found.lower, found.upper)]
        assert np.mean(held) == pytest.approx(0.9, abs=0.06), name


def test_a_function_is_calibrated_as_a_named_summary_is(model):
    named, own = (model.predict_summary(EARLY, of) for of in ("sum", lambda path: path.sum()))
    pd.testing.assert_frame_equal(own, named, rtol=2e-3)
    with pytest.raises(CardcpError, match="one finite number"):
        model.predict_summary(EARLY, lambda path: path)
    with pytest.raises(CardcpError, match="no whole horizon"):
        model.predict_summary(EARLY[EARLY.ds < 40], np.ptp)


def test_a_backtest_is_predict_at_each_origin(model):
    tested = model.backtest(WALKS, 2)
    first, past = tested[: 60 * H], model.predict(WALKS[WALKS.ds < 138])
    pd.testing.assert_frame_equal(first[past.columns], past, rtol=1e-5)
    assert (first.origin == 137).all() and (first.ds == first.origin + first.step).all()
    assert first.y.tolist() == WALKS.y[WALKS.ds.between(138, 143)].tolist()
    assert first.naive.to_numpy() == pytest.approx(WALKS.y[WALKS.ds == 137].repeat(H).to_numpy())


def test_a_series_has_one_answer_in_any_order_company_and_units(model, tmp_path):
    whole = model.predict(EARLY)
    shuffled = EARLY.sample(frac=1, random_state=0)
    found = model.predict(shuffled)
    assert found.unique_id.unique().tolist() == shuffled.unique_id.unique().tolist()
    alone = model.predict(EARLY[EARLY.unique_id == "s7"].assign(unique_id="unseen"))
    model.save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.predict(EARLY), whole)
    assert loaded.get_params() == model.get_params() | {"known": []}
    for each in (found[found.unique_id == "s7"], alone):
        assert each.upper.to_numpy() == pytest.approx(whole.upper[7 * H : 8 * H].to_numpy(), 1e-5)
    widths = [
        (each.upper - each.lower).mean()
        for each in (whole, model.predict(EARLY.assign(y=1e9 + EARLY.y / 1e3)))
    ]
    assert widths[1] * 1e3 == pytest.approx(widths[0], rel=0.05)


def test_nothing_after_an_origin_reaches_the_model_or_a_backtest():
    frame = long(walks(8, 70), price=walks(8, 70, 1))
    changed = frame.assign(y=frame.y.where(frame.ds < 58, -1000 * frame.y))
    fitted = [
        tiny(known="price", settings={"data.calibration": 12}).fit(f) for f in (frame, changed)
    ]
    first, second = (each.predictor_.state_dict() for each in fitted)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert fitted[0].predictor_.model.preprocessing == fitted[1].predictor_.model.preprocessing
    # Both have seen these values, so a backtest must fit again.
    tested = [
        each.backtest(f, 2)[: 8 * H] for each, f in zip(fitted, (frame, changed), strict=True)
    ]
    pd.testing.assert_frame_equal(*(each[["mean", "lower", "upper", "naive"]] for each in tested))


def test_the_order_of_rows_does_not_change_training():
    frame = long(walks(5, 60))
    fitted = [tiny().fit(each) for each in (frame, frame.sample(frac=1, random_state=1))]
    pd.testing.assert_frame_equal(*(each.predict(frame) for each in fitted))


def test_awkward_series_get_finite_ordered_bands():
    random = np.random.default_rng(0)
    values = walks(8, 120)
    values[0], values[1], values[2] = 7.25, 0, random.poisson(0.3, 120)
    values[3, random.random(120) < 0.3], values[4, :117], values[5, :119] = np.nan, np.nan, np.nan
    values[3, -1], values[6] = np.nan, values[6] - 100
    frame = long(values)
    frame = frame[frame.y.notna() | (frame.unique_id == "s3")]
    frame = frame[(frame.unique_id != "s7") | (frame.ds < 50) | (frame.ds > 100)]
    fitted = tiny(prior_epochs=3).fit(frame)
    found, paths = fitted.predict(frame), fitted.sample(frame, 100)
    assert found.ds.tolist() == [*range(120, 120 + H)] * 8
    assert np.isfinite(paths).all() and (found.upper - found.lower).between(0, 1e3).all()
    assert abs(paths[0] - 7.25).max() < 0.01 and np.median(paths[1]) == 0
    counts = [paths[1:3], found[H : 3 * H][["lower", "upper"]].to_numpy()]
    assert all((each >= 0).all() and (each % 1 == 0).all() for each in counts)
    assert 0.5 < (paths[2] == 0).mean() < 0.9


def test_a_known_covariate_is_used_and_must_be_given():
    random = np.random.default_rng(0)
    on = random.random((10, 126)) < 0.3
    frame = long(10 + 5 * on + 0.3 * random.normal(size=on.shape), offer=np.where(on, "yes", "no"))
    past, future = frame[frame.ds < 120], frame[frame.ds >= 120]
    fitted = tiny(known=["offer"], prior_epochs=6, settings={"model.prior.lr": 0.01}).fit(past)
    found = fitted.predict(past, future.drop(columns="y"))
    assert abs(found["mean"].to_numpy() - future.y.to_numpy()).mean() < 0.8  # 2.1 without it
    for same in (fitted.predict(past, frame), fitted.predict(frame.assign(y=past.y))):
        pd.testing.assert_frame_equal(same, found)
    with pytest.raises(CardcpError, match="offer is missing for the series s0 at 120"):
        fitted.predict(past)
    with pytest.raises(CardcpError, match="offer is missing for the series s3 at 124"):
        fitted.sample(past, 2, future[(future.unique_id != "s3") | (future.ds != 124)])


def test_several_targets_are_drawn_jointly():
    a = walks(12, 100)
    frame = long(a, b=2 * a + 0.3 * walks(12, 100, 1)).assign(region=7)
    fitted = tiny(target=["y", "b"], id=["region", "unique_id"], diffusion_epochs=30).fit(frame)
    paths = fitted.sample(frame, 200)
    assert paths.shape == (12, 200, H, 2)
    assert np.corrcoef(paths[0, :, -1].T)[0, 1] > 0.6
    ends = [f"{end}_{name}" for name in "yb" for end in ("mean", "lower", "upper")]
    assert [*fitted.predict(frame)] == ["region", "unique_id", "ds", *ends]
    totals = fitted.predict_summary(frame)
    assert totals.region.dtype == np.int64
    assert totals.mean_b.to_numpy() == pytest.approx(
        H * frame.b[frame.ds == 99].to_numpy(), rel=0.05
    )


def test_online_bands_follow_a_change_and_count_each_value_once():
    steps = np.random.default_rng(0).normal(size=(30, 200))
    steps[:, 80:] *= np.where(np.random.default_rng(1).random((30, 120)) < 0.06, 30, 1)
    frame = long(steps.cumsum(1))
    online = tiny(method="online").fit(frame[frame.ds < 80])
    fixed, before = tiny().fit(frame[frame.ds < 80]), online.predict(frame)
    late = [each.backtest(frame, 20, "path").query("origin > 110") for each in (online, fixed)]
    moving, still = (each.groupby(["unique_id", "origin"]).covered.min().mean() for each in late)
    assert still < 0.85 < moving < 0.96
    pd.testing.assert_frame_equal(online.predict(frame), before)
    once = online.update(frame).predict(frame)
    assert not once.equals(before) and online.fitted_["n_updated"]
    pd.testing.assert_frame_equal(online.update(frame).predict(frame), once)
    with pytest.raises(CardcpError, match="online"):
        fixed.update(frame)


TIMES = {
    "hours through a clock change": pd.date_range(
        "2023-10-26 12:00", periods=66, freq="h", tz="Europe/Paris"
    ),
    "hours after one": pd.date_range("2023-10-28", periods=66, freq="h", tz="Europe/Paris"),
    "days through one": pd.date_range("2023-01-23", periods=66, freq="D", tz="Europe/Paris"),
    "business days": pd.bdate_range("2023-01-04", periods=66),
    "weeks": pd.date_range("2020-01-05", periods=66, freq="W"),
    "four weeks": pd.date_range("2020-01-05", periods=66, freq="28D"),
    "month ends": pd.date_range("2015-01-31", periods=66, freq="ME"),
    "business month ends": pd.date_range("2015-01-30", periods=66, freq="BME"),
    "business month starts": pd.date_range("2015-01-01", periods=66, freq="BMS"),
    "quarters": pd.date_range("2000-01-01", periods=66, freq="QS"),
    "years": pd.date_range("1950-01-01", periods=66, freq="YS"),
    "fives": pd.Index(range(-20, 310, 5)),
    "compact days": pd.date_range("2023-11-01", periods=66).strftime("%Y%m%d").astype("int64"),
    "compact months": pd.period_range("2015-01", periods=66, freq="M")
    .strftime("%Y%m")
    .astype("int64"),
}


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_the_next_times_continue_the_step(times):
    frame = one(times[:-H]).drop([7, 20, 21])
    fitted = tiny(id=None, context=8).fit(frame)
    assert fitted.predict(frame).ds.tolist() == times[-H:].tolist()
    if times.dtype.kind == "M":
        assert fitted.predict(frame.astype({"ds": str})).ds.tolist() == times[-H:].tolist()


@settings(max_examples=8)
@given(st.sets(st.integers(1, 88), max_size=30), st.integers(1, 90))
def test_a_gap_is_the_same_as_a_missing_value(model, gaps, kept):
    frame = EARLY[:90][-kept:]
    is_gap = frame.ds.isin(gaps)
    absent, blank = (
        model.predict(f) for f in (frame[~is_gap], frame.assign(y=frame.y.mask(is_gap)))
    )
    pd.testing.assert_frame_equal(absent, blank)


DAYS = long(walks(3, 60), pd.date_range("2024-01-01", periods=60))
WEEKLY = long(walks(1, 9), pd.date_range("2024-01-01", periods=9, freq="7D")).assign(unique_id="w")
FAULTS = {
    "The series s1 has two rows at 2024-01-05": pd.concat([DAYS, DAYS[64:65]]),
    "series w has mixed steps: it goes from 2024-01-01 to 2024-01-08": pd.concat([DAYS, WEEKLY]),
    "s0 has mixed steps: it goes from 2024-01-03 to 2024-01-03 12:00": pd.concat(
        [DAYS, DAYS[2:3].assign(ds=pd.Timestamp("2024-01-03 12:00"))]
    ),
    "s0 jumps from 149 to 1000000000": pd.concat([WALKS, WALKS[:1].assign(ds=10**9)]),
    "ds holds 0.5": WALKS.assign(ds=WALKS.ds + 0.5),
    "no column y": DAYS.drop(columns="y"),
    "have no ds": DAYS.assign(ds=DAYS.ds.mask(DAYS.index == 3)),
    "Too few values": DAYS.groupby("unique_id").head(12),
    "several columns named y": pd.concat([DAYS, DAYS.y], axis=1),
    "has no rows": DAYS[:0],
    "pandas DataFrame": DAYS.to_numpy(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(CardcpError, match=message):
        tiny().fit(FAULTS[message])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": 0}, "horizon"),
        ({"alpha": 1}, "alpha"),
        ({"method": "ncp"}, "cp, online or naive"),
        ({"settings": {"data.seasn": 3}}, "Did you mean data.season"),
        ({"known": "y"}, "one role"),
        ({"backbone": nn.Linear(3, 1)}, "dict of past"),
        ({"settings": {"data.bounds": [0, 50]}}, "beyond data.bounds"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(CardcpError, match=message):
        CARDForecaster(**{"horizon": H} | arguments).fit(DAYS)


def test_new_rows_must_keep_the_step(model):
    with pytest.raises(CardcpError, match="mixed steps"):
        model.predict(EARLY[EARLY.ds % 2 == 0])
    with pytest.raises(CardcpError, match="nothing to forecast the series s0"):
        model.predict(EARLY.assign(y=EARLY.y.mask(EARLY.unique_id == "s0")))
    with pytest.raises(NotFittedError):
        clone(model).predict(EARLY)
    assert copy.deepcopy(model).predict(EARLY[:90]).equals(model.predict(EARLY[:90]))


def test_dated_series_are_cut_at_one_time_however_they_end():
    frame = long(walks(12, 112), pd.date_range("2024-01-01", periods=112))
    step, number = frame.groupby("unique_id").cumcount(), frame.unique_id.str[1:].astype(int)
    frame = frame[step < np.where(number == 0, 112, np.where(number < 8, 60, 100))]
    changed = frame.assign(y=frame.y.where(step < 100, -5.5))
    first, second = (tiny().fit(each) for each in (frame, changed))
    pd.testing.assert_frame_equal(first.predict(frame), second.predict(frame))
    assert first.backtest(frame, 1).origin.unique().tolist() == [frame.ds[93]]


def test_a_few_new_series_or_one_refund_leave_the_bands_finite():
    values = np.random.default_rng(0).poisson(20, (3, 150)).astype(float)
    values[0, 135], values[1:, :-8] = -1, np.nan
    fitted = tiny().fit(frame := long(values).dropna())
    assert np.isfinite(fitted.predict(frame, band="path").upper).all()
    above = fitted.predict_summary(frame, lambda path: (path > 20).sum())
    assert (above[["lower", "upper"]] % 1 == 0).all(axis=None)


@pytest.mark.parametrize("step", ["D", "6h"])
def test_offsets_of_one_season_do_not_fix_the_zone(step):
    times = pd.date_range(end="2023-04-06", periods=110, freq=step).tz_localize("Europe/Paris")
    frame = one(times).astype({"ds": str})
    fitted = tiny(id=None, context=8).fit(frame[:60])
    assert fitted.predict(frame[:-H]).ds.tolist() == times[-H:].tolist()


def test_a_spreadsheets_habits_are_read():
    quarters = pd.period_range("2000", periods=66, freq="Q").astype(str)
    frame = one(quarters).assign(event=[None, None, "fair"] * 22).rename(columns={"y": "sold "})
    frame.loc[58, "sold "] = -999
    own = {"id": None, "target": frame.columns[1:2], "known": "event"}
    fitted = tiny(**own, settings={"data.missing": [-999]}).fit(frame[:60])
    found = fitted.predict(frame[:60], frame[60:])
    assert found.ds[0] == pd.Timestamp("2015-01-01") and found.lower.min() > 50


def test_an_update_without_the_past_says_so():
    online = tiny(method="online").fit(EARLY[:900])
    with pytest.warns(CardcpWarning, match="with their past"):
        online.update(WALKS[WALKS.ds.between(90, 100)])
    assert not online.fitted_["n_updated"]


def test_too_few_windows_give_infinite_bands():
    with pytest.warns(CardcpWarning, match="bands are infinite"):
        fitted = tiny(id=None).fit(frame := one(range(20)))
    assert np.isinf(fitted.predict(frame).upper).all()


def test_declared_bounds_cut_paths_and_bands():
    frame = long((0.97 + 0.05 * np.random.default_rng(0).normal(size=(6, 80))).clip(0, 1))
    fitted = tiny(settings={"data.bounds": [0, 1]}).fit(frame)
    assert fitted.sample(frame, 50).max() == 1 == fitted.predict(frame, band="path").upper.max()


class LastValue(nn.Module):
    def forward(self, x):
        spread = torch.tensor([-1.0, 0, 1]) * torch.arange(1, H + 1)[:, None, None].sqrt()
        return x["past"][:, -1:, :, None] + 0.3 * spread


class Linear(nn.Module):
    def __init__(self, context, horizon):
        super().__init__()
        self.layer = nn.Linear(context, horizon)

    def forward(self, x):
        return self.layer(x["past"].mT).mT


@pytest.mark.parametrize("backbone", [LastValue(), Linear])
def test_a_backbone_of_ones_own_may_be_frozen(backbone, tmp_path):
    keys = {key: value for key, value in SMALL.items() if not key.startswith("backbone")}
    keys |= {"model.prior.lr": 0.03}
    fitted = CARDForecaster(H, backbone=backbone, prior_epochs=3, diffusion_epochs=2, settings=keys)
    found = fitted.fit(EARLY).predict(EARLY)
    assert abs(found["mean"][::H].to_numpy() - EARLY.y[EARLY.ds == 89].to_numpy()).mean() < 0.6
    fitted.save(tmp_path / "saved")
    assert cardcp.load(tmp_path / "saved", backbone_class=backbone).predict(EARLY).equals(found)


def test_the_predictor_takes_a_window(model):
    past = torch.tensor(EARLY.y[:90].to_numpy())[None, -32:, None]
    assert (
        model.predictor_({"past": past})["upper"][0].tolist()
        == model.predict(EARLY[:90]).upper.tolist()
    )


def test_a_share_of_zero_may_be_a_float():
    data = SeriesFrame(frame=EARLY, horizon=H, id="unique_id", test=0.0, calibration=0.0)
    data.setup()
    assert len(data.test_rows.y) == len(data.calibration_rows.y) == 0
