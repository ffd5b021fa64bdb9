"""What is saved of an input column is an aggregate, or is shared by five rows."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

from cardcp import CardcpWarning, CARDRegressor, load


def fit(x, y, epochs=2, **keys):
    return CARDRegressor(model="prior", prior_epochs=epochs, **keys).fit(x, y)


def saved_columns(model, folder):
    model.save(folder)
    return json.loads((folder / "model/model.json").read_text())["preprocessing"]["features"]


@pytest.mark.parametrize("model", ["prior", "ensemble"])  # the second has plain scaling
@pytest.mark.parametrize("repeats", [1, 4])
def test_rare_levels_are_nowhere_in_a_saved_model(model, repeats, tmp_path):
    random = np.random.default_rng(0)
    mails = [f"person{n}@example.org" for n in range(200)] * repeats + ["shared"] * 5
    x = pd.DataFrame({"mail": pd.Categorical(mails), "x": random.normal(size=len(mails))})
    fitted = CARDRegressor(model=model, prior_epochs=1).fit(x, random.normal(size=len(x)))
    mail, _ = saved_columns(fitted, tmp_path)
    assert (mail["levels"], mail["effects"]) == (["shared"], [])
    assert not any(b"example.org" in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())
    np.testing.assert_array_equal(load(tmp_path).predict(x), fitted.predict(x))


def test_pooled_and_unseen_levels_predict_like_the_rare_rows_without_a_warning():
    shops = ["big"] * 60 + ["large"] * 60 + [f"small {n // 3}" for n in range(180)]
    y = np.repeat([0.0, 10, 20], [60, 60, 180]) + np.random.default_rng(0).normal(size=300)
    with warnings.catch_warnings(action="error", category=CardcpWarning):
        model = fit(x := pd.DataFrame({"shop": shops}), y, 60)
        assert np.abs(model.predict(x) - y).mean() < 1
        for shop in "small 7", "new":
            assert model.predict({"shop": shop}) == pytest.approx(20, abs=1)


def test_only_in_a_table_of_counts_does_a_weight_count_as_rows(tmp_path):
    cells, y = pd.DataFrame({"town": np.repeat([*"abcdefghij"], 2)}), np.arange(20.0) % 2
    counts = np.array([1, 2] + [30, 11] * 9)
    for case, (x, weights, levels) in enumerate(
        [
            (cells, counts, [*"bcdefghij"]),
            (cells, np.full(20, 10), []),
            (cells, counts**0.5, []),
            (cells.assign(age=range(20)), counts, []),
        ]
    ):
        model = CARDRegressor(model="prior", prior_epochs=1).fit(x, y, sample_weight=weights)
        assert saved_columns(model, tmp_path / str(case))[0]["levels"] == levels


def test_no_rows_own_number_or_date_is_saved(tmp_path):
    random, n = np.random.default_rng(0), 101
    days = 19_000 + 900 * random.random(n)
    days[0] = 2_900_000
    numbers = {
        "even": random.normal(size=n),
        "heavy": random.lognormal(0, 3, n),
        "once": np.append(52_317.0, np.full(n - 1, np.nan)),
    }
    x = pd.DataFrame(numbers | {"at": (days * 86_400).astype("datetime64[s]")})
    columns = saved_columns(fit(x, random.normal(size=n)), tmp_path)
    assert columns[1]["knee"]
    for column, own in zip(columns, [*numbers.values(), days], strict=True):
        stored = [value for value in column.values() if isinstance(value, float)]
        if knee := column.get("knee"):
            stored += [np.median(own) + sign * knee / 1.4826 for sign in (-1, 1)]
        assert not np.isclose(np.array(stored)[:, None], own, rtol=1e-8).any()
