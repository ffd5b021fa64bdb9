"""Training fixes how each column is read. Later rows are only looked up in that."""

import json
from dataclasses import asdict
from datetime import time
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from frames import prepared, training_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from cardcp import CARDRegressor
from cardcp.data.columns import Date, Number
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.tabular import labelled
from cardcp.errors import CardcpError, CardcpWarning
from cardcp.tables import Dialect, interpret, stream_table
from cardcp.targets import Classification

CLOCKS = [f"{n % 24:02}:{7 * n % 60:02}:{n:02}" for n in range(60)]
# Each column's training cells, and others that new rows may hold.
COLUMNS = {
    "region": (["NA", "EU", "AS"], ["LATAM", "", "na", "7"]),
    "wall": (["brick", "NA", "None"], ["DE", "", "true"]),
    "garden": (["true", "FALSE", "None"], ["maybe", "-", "1", "0.0", ""]),
    "code": (["345.1", "345.10", "1", "007"], ["1.0", "345.100", "7", "1,0", "V1"]),
    "size": (["1.5", "1,200", "3"], ["1.234", "2,500.5", "NA", "7%", ""]),
    "fee": (["0"], ["250", ""]),
    "day": (["13/01/2024", "01/02/2024"], ["03/04/2024", "2031-05-06", "5 Jan 2020", ""]),
    "at": (CLOCKS, ["7:05 pm", ""]),
}


def fitted(columns, rows=60, **keys):
    frame = pd.DataFrame({name: np.resize(cells, rows) for name, cells in columns.items()})
    if "y" not in frame:
        frame["y"] = np.random.default_rng(0).normal(size=rows)
    return prepared(frame, **{"test": 0, "calibration": 0} | keys)


def encoded(schema, frame):
    reading = interpret(pd.DataFrame(frame), schema.kinds, Dialect(**schema.source))
    return schema.encode_x(schema.parse(reading.frame))


@pytest.fixture(scope="module")
def schema():
    trained = {name: cells for name, (cells, _) in COLUMNS.items()}
    return fitted(trained, categorical=["code"]).preprocessing


ROWS = st.lists(
    st.fixed_dictionaries({name: st.sampled_from(a + b) for name, (a, b) in COLUMNS.items()}),
    min_size=2,
    max_size=6,
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(ROWS, st.permutations(list(COLUMNS)), st.integers(1, 4))
def test_a_row_reads_the_same_alone_reordered_in_chunks_and_after_saving(
    schema, tmp_path_factory, rows, order, size
):
    alone = torch.cat([encoded(schema, [row]) for row in rows])
    saved = Preprocessing.restored(json.loads(json.dumps(asdict(schema))))
    assert encoded(saved, pd.DataFrame(rows)[order]).equal(alone)
    path = tmp_path_factory.mktemp("rows") / "new.csv"
    pd.DataFrame(rows)[order].assign(id=1).to_csv(path, index=False)
    with mock.patch("cardcp.tables.grid.chunk_rows", return_value=size):
        chunks = list(stream_table(path, Dialect(), saved.kinds, [], Dialect(**saved.source)))
    assert len(chunks) == -(-len(rows) // size)
    assert torch.cat([saved.encode_x(saved.parse(frame)) for frame, _ in chunks]).equal(alone)


@pytest.mark.parametrize(
    ("trained", "new", "levels"),
    [
        (["NA", "EU", "AS"], ["NA", "LATAM"], ["NA", "unseen"]),
        (["brick", "NA"], ["NA", "DE"], [None, "unseen"]),
        (["true", "false", ""], ["None", "maybe", "TRUE"], [None, "unseen", "true"]),
        (["345.1", "345.10", "1"], ["345.10", "345.1", "1.0"], ["345.10", "345.1", "1"]),
        (["250", "250.0", "250.00"], ["250.00", "250.0", "250"], ["250.00", "250.0", "250"]),
        (["1.50", "2.0", "007"], ["1,5", "2", "7", "1.50"], ["1.5", "2", "007", "1.5"]),
    ],
)
def test_new_cells_find_their_trained_level(trained, new, levels):
    schema = fitted({"c": trained}, categorical=["c"]).preprocessing
    places = schema.parse(interpret(pd.DataFrame({"c": new}), schema.kinds, Dialect()).frame)
    assert [[*schema.features[0].levels, "unseen"][int(place)] for place in places] == levels


def test_labels_are_looked_up_in_the_trained_classes():
    frame = pd.DataFrame({"y": ["NA", "1.0", "b"]})
    assert Classification(2, ["1", "b"]).read(labelled(frame, ["y"], ["1", "b"])).tolist() == [0, 1]
    target = Classification(3, ["1", "NA", "b"])
    assert target.read(labelled(frame, ["y"], target.names)).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("trained", "new"),
    [([0.0], 250), ([0.3, 0.1 + 0.2], 250), ([7, np.nan], 9), (["2024-01-05"], "2025-06-01")],
)
def test_an_input_that_was_constant_stays_without_effect(trained, new):
    schema = fitted({"fee": trained}).preprocessing
    assert encoded(schema, {"fee": [new]}).equal(encoded(schema, {"fee": trained[:1]}))


@pytest.mark.parametrize("size", [1e200, 1e-200])
@pytest.mark.parametrize("sigma", [0.1, 3])
def test_the_size_of_an_input_does_not_matter(size, sigma):
    x = np.random.default_rng(0).lognormal(0, sigma, 60)
    torch.testing.assert_close(*(training_rows(fitted({"x": each})) for each in (size * x, x)))


def test_dropped_columns_are_named_unless_the_user_dropped_them():
    words = [f"person {n}" for n in range(60)]
    with pytest.warns(CardcpWarning, match=r"Not used.*: name, empty\. "):
        fitted({"x": [1, 2], "name": words, "empty": [""], "own": words}, ignore=["own"])


def test_a_time_of_day_goes_round_the_clock():
    schema = fitted({"at": CLOCKS}).preprocessing
    x = encoded(schema, {"at": ["06:00:00", "6:00 PM", time(18), "23:59:59.9", "0:00"]})
    np.testing.assert_allclose(x[:, 1:], [[1, 0], [-1, 0], [-1, 0], [0, 1], [0, 1]], atol=1e-4)
    with pytest.raises(CardcpError, match="'2024-01-05' on row 1, which is not a time of day"):
        encoded(schema, {"at": ["2024-01-05"]})


def test_a_few_times_are_a_category_and_a_declared_kind_holds():
    assert fitted({"at": CLOCKS[:9]}).preprocessing.kinds == {"at": "category"}
    assert fitted({"at": CLOCKS[:9]}, dates=["at"]).preprocessing.kinds == {"at": "time"}
    assert fitted({"at": CLOCKS}, categorical=["at"]).preprocessing.kinds == {"at": "category"}


def dated(effect):
    """Nine months, in which the input `season` falls and then starts to rise."""
    random, days = np.random.default_rng(0), np.arange(400) * 0.7
    season = np.cos(days / 58)
    y = 3 * season + effect * days / 280 + 0.3 * random.normal(size=400)
    when = pd.Timestamp("2024-07-01") + pd.to_timedelta(days.astype(int), "D")
    return {"when": when, "season": season + 0.1 * random.normal(size=400), "row": days, "y": y}


def test_a_trend_is_carried_on_only_if_it_predicts_later_training_rows():
    when, _, row = fitted(
        dated(20) | {"season": [1, 2, 3]}, 400, time="when"
    ).preprocessing.features
    assert when.holds and not row.unused
    with pytest.warns(CardcpWarning, match="row only restates when"):
        data = fitted(dated(0), 400, time="when")
    when, season, row = data.preprocessing.features
    assert not when.holds and row.unused and not season.unused
    x = training_rows(data)[0]
    hidden = x[:, when.width - 1].bool()
    assert 0.4 < hidden.float().mean() < 0.6 and not x[hidden, 0].any()
    waves = encoded(data.preprocessing, dated(0))[:, 1:3]
    torch.testing.assert_close(x[:, 1:3].sort(0).values, waves.sort(0).values)
    later = when.encode(torch.tensor([when.last, when.last + 30], dtype=torch.float64))
    assert later[:, [0, -1]].tolist() == [[pytest.approx(3**0.5), 0], [0, 1]]
    assert not fitted(dated(0), 400, time="when", numeric=["row"]).preprocessing.features[2].unused


def test_a_harmless_trend_is_hidden_only_in_a_split_by_time():
    columns = {
        "when": dated(0)["when"],
        "x": np.arange(400) % 9,
        "y": np.arange(400) % 9 + np.arange(400) % 2,
    }
    assert fitted(columns, 400).preprocessing.features[0].holds
    assert not fitted(columns, 400, time="when").preprocessing.features[0].holds


def test_later_rows_are_no_worse_with_the_date():
    frame = pd.DataFrame(dated(0)).drop(columns="row")
    y, errors = frame.pop("y"), []
    for x in frame, frame[["season"]]:
        model = CARDRegressor(model="prior", prior_epochs=40).fit(x[:280], y[:280])
        errors.append(np.sqrt(np.mean((model.predict(x[280:]) - y[280:]) ** 2)))
    assert errors[0] < 1.25 * errors[1]


def test_columns_stored_in_format_1_encode_as_they_did():
    days = torch.tensor([-7, 3.5, 700, torch.nan], dtype=torch.float64)
    stored = Date("d", first=0, last=14, periods=[7], gaps=True)
    expected = [[-(3**0.5), 0, 1, 0], [-(3**0.5) / 2, 0, -1, 0], [3**0.5, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(stored.encode(days), expected, atol=1e-9)
    assert Number("fee").encode(days[1:2]).item() == 3.5
