"""Dates are read on the clock of training, and a far one does not flatten the others."""

import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from cardcp import CardcpError, CARDRegressor, load

DENVER, PARIS = "America/Denver", "Europe/Paris"
FORMS = {
    "zone": lambda times: times,
    "text": lambda times: times.astype(str),
    "objects": lambda times: times.astype(object),
    "offset": lambda times: pd.to_datetime(times.astype(str)),
    "naive": lambda times: times.dt.tz_localize(None),
}


def hours(start, zone, n=400):
    return pd.Series(pd.date_range(start, periods=n, freq="h", tz=zone))


def cycle(times):
    return 10 * np.sin(2 * np.pi * times.dt.hour.to_numpy() / 24)


def fit(x, y, epochs=2):
    settings = {"model.prior.members": 3, "model.prior.tiles": False}
    model = CARDRegressor(model="prior", prior_epochs=epochs, settings=settings)
    return model.fit(pd.DataFrame(x), y)


def predict(model, times):
    return model.predict(pd.DataFrame({"at": times}))


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.mark.parametrize("trained", FORMS)
def test_the_same_clock_times_read_alike_in_any_form(trained, tmp_path):
    times = hours("2024-01-01", DENVER)
    fit({"at": FORMS[trained](times)}, cycle(times)).save(tmp_path / "saved")
    model = load(tmp_path / "saved")
    expected = predict(model, FORMS[trained](times))
    for form in FORMS.values():
        np.testing.assert_array_equal(predict(model, form(times)), expected)
    for zone in () if trained == "naive" else ("UTC", "Asia/Tokyo"):
        for form in "zone", "text":
            moved = FORMS[form](times.dt.tz_convert(zone))
            np.testing.assert_array_equal(predict(model, moved), expected)


@pytest.mark.parametrize(
    ("zone", "form"), [(PARIS, "zone"), (PARIS, "text"), ("Europe/London", "text")]
)
def test_the_local_clock_drives_the_daily_cycle_in_another_season(zone, form):
    winter, summer = hours("2024-01-01", zone), hours("2024-07-01", zone, 48)
    model = fit({"at": FORMS[form](winter)}, cycle(winter), 40)
    found = predict(model, FORMS[form](summer))
    np.testing.assert_array_equal(found, predict(model, FORMS["naive"](summer)))
    assert rmse(found, cycle(summer)) < 0.6  # an hour out gives 1.85


def test_another_zone_is_refused_only_where_offsets_leave_the_local_time_open():
    summer = hours("2024-07-01", PARIS, 5)
    for start, n in ("2024-01-01", 400), ("2024-03-25", 400):
        times = hours(start, PARIS, n)
        model = fit({"at": times.astype(str)}, cycle(times))
        if start == "2024-01-01":
            with pytest.raises(CardcpError, match=r"another time zone.*Convert the times"):
                predict(model, summer.dt.tz_convert("UTC"))
        else:
            found = predict(model, summer.dt.tz_convert("UTC"))
            np.testing.assert_array_equal(found, predict(model, summer))


def test_a_model_that_stored_no_zones_reads_utc(tmp_path):
    times = hours("2024-01-01", DENVER)
    fit({"at": times}, cycle(times)).save(tmp_path)
    path = tmp_path / "model/model.json"
    stored = json.loads(path.read_text())
    del stored["preprocessing"]["source"]["zones"]
    path.write_text(json.dumps(stored))
    model, utc = load(tmp_path), times.dt.tz_convert(None)
    for form in times, times.astype(str):
        np.testing.assert_array_equal(predict(model, form), predict(model, utc))


@pytest.mark.parametrize(
    ("far", "share"),
    [
        (["9999-12-31"], 0.1),
        (["9999-12-31"], 0.6),
        (["0001-01-01"], 0.1),
        (["1900-01-01", "2099-12-31"], 0.2),
        (["1970-01-01"], 0.01),
    ],
)
def test_far_dates_hardly_change_the_others(far, share):
    random = np.random.default_rng(0)
    days = random.integers(0, 700, 700)
    dates = (np.datetime64("2022-01-01") + days).astype(str)
    y, is_far = days / 35 + 0.1 * random.normal(size=700), random.random(700) < share
    dates[is_far], y[is_far] = random.choice(far, is_far.sum()), 5
    found = predict(fit({"at": dates[:500]}, y[:500], 40), dates[500:])
    assert rmse(found[~is_far[500:]], y[500:][~is_far[500:]]) < 0.4
    assert share < 0.1 or rmse(found[is_far[500:]], 5) < 0.4


def test_a_far_date_reads_alike_in_any_spelling():
    dates = [*map(str, np.datetime64("2022-01-01") + np.arange(50)), *["9999-12-31"] * 10]
    model = fit({"at": dates}, np.arange(60.0))
    spellings = ["31.12.9999", "Dec 31, 9999", "99991231", "9999-12-31T00:00-05:00"]
    for cell in *spellings, datetime(9999, 12, 31):
        assert predict(model, [cell]) == predict(model, ["9999-12-31"])
