"""Files as people type and save them give the clean file's results, in every command."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cardcp import load

QUICK = ["data=table", "model=prior", "model.prior.epochs=2", "data.target=price"]
QUICK += ["model.prior.members=2", "model.prior.tiles=false", "model.prior.trees=false"]


def table(seed=0, n=120):
    random = np.random.default_rng(seed)
    columns = {
        "area": random.uniform(30, 200, n).round(1),
        "side": random.choice(["north", "south"], n),
        "at": pd.date_range(f"2024-0{1 + 6 * seed}-01", periods=n, freq="h", tz="Europe/Paris"),
    }
    return pd.DataFrame(columns | {"price": (columns["area"] + random.normal(size=n)).round(2)})


def text(frame, second="", **keys):
    header, rest = frame.to_csv(index=False, lineterminator="\n", **keys).split("\n", 1)
    return f"{header}\n{second}{rest}"


@pytest.fixture
def train(call):
    def train(content, *keys, run="run"):
        Path(f"{run}.csv").write_text(content)
        return call("train", *QUICK, f"data.path={run}.csv", f"run={run}", *keys)

    return train


@pytest.fixture
def predict(call):
    def predict(content, run="run"):
        Path("out.csv").unlink(missing_ok=True)
        if isinstance(content, str):
            Path("new").write_text(content)
        else:
            content.to_parquet("new")
        call("predict", f"run={run}", "input=new", "output=out.csv").ok()
        return pd.read_csv("out.csv", dtype=str)

    return predict


def typed(frame):
    side = frame["side"].where(frame.index % 3 > 0, frame["side"].str.title())
    return frame.assign(side=side).rename(columns=str.upper)


def test_new_rows_give_the_clean_files_predictions(train, predict):
    train(text(table()), "method.by=side").ok()
    new = table(1, 60)
    clean = predict(text(new))
    for content in (
        text(typed(new)),
        text(new, "m²,,,EUR\n"),
        text(new, "-,,,$\n"),
        text(new.drop(columns="price"), "-,,\n"),
        text(new.assign(at=new["at"].dt.tz_localize(None))),
        text(new.assign(at=new["at"].dt.strftime("%d.%m.%Y %H.%M.%S")), sep=";", decimal=","),
        new,
    ):
        pd.testing.assert_frame_equal(predict(content), clean)
    assert len(predict(text(new, "NA,north,,\n"))) == 61


def test_training_and_calibrating_on_a_typed_file_give_the_clean_run(call, train, predict):
    found = []
    for run, write in ("clean", text), ("typed", lambda f: text(typed(f), "m²,,,EUR\n")):
        said = train(write(table()), "method.by=side", run=run).ok()
        Path("later.csv").write_text(write(table(1)))
        call("calibrate", f"run={run}", "input=later.csv").ok()
        call("evaluate", f"run={run}", "input=later.csv").ok()
        found.append(load(run, calibration="latest").predict_interval(table(1)))
    np.testing.assert_array_equal(*found)
    assert "line 2 holds units" in said.out + said.err


@pytest.mark.parametrize(
    ("labels", "key", "classes"),
    [
        (["3.1", "3.10", "3.9"], "data.task=classification", None),
        (["3.0", "3.10", "3.9"], "data.task=classification", None),
        (["3.10", "3.20", "3.9"], "data.categorical=[price]", None),
        (["01", "1", "2"], "data.task=classification", None),
        (["1.0", "2.0", "10.0"], "data.task=classification", ["1", "2", "10"]),
        (["yes", "yes", "Yes", "no", "no", "NO"], "data.task=auto", ["no", "yes"]),
    ],
)
def test_classes_come_back_as_they_are_written(call, train, predict, labels, key, classes):
    frame = table(n=300).assign(price=np.resize(labels, 300))
    train(text(frame, quoting=1), key).ok()
    found = predict(text(frame[:20]))
    assert [name[2:] for name in found if name.startswith("p_")] == (classes or labels)
    assert set(found["label"]) <= set(classes or labels)
    call("evaluate", "run=run").ok()
    call("evaluate", "run=run", "input=run.csv").ok()


@pytest.mark.parametrize("step", ["h", "7min"])
def test_times_of_day_may_have_dots(train, predict, step):
    clock = pd.date_range("2024-01-01", periods=240, freq=step)
    clean, dotted = (table(n=240).assign(at=clock.strftime(f)) for f in ("%H:%M:%S", "%H.%M.%S"))
    train(text(clean), run="clean").ok()
    train(text(dotted, sep=";", decimal=",")).ok()
    expected = predict(text(clean), "clean")
    for content in text(dotted, sep=";", decimal=","), text(clean):
        pd.testing.assert_frame_equal(predict(content), expected)


@pytest.mark.parametrize("rows", [[0], [90], range(120)])
def test_a_nul_in_a_cell_is_named(train, rows):
    frame = table()
    frame.loc[rows, "side"] = "north\0"
    ran = train(text(frame))
    ran.refused(f"line {rows[0] + 2} holds a NUL character", "north", "Remove")
    assert "encoding" not in ran.err and "UTF" not in ran.err.upper()


def test_a_later_chunk_may_bring_the_first_class_that_is_not_whole(call, train, monkeypatch):
    frame = table().sort_values("area")
    frame["price"] = np.where(frame["area"] < 115, 1, 2.5)
    train(text(frame), "data.task=classification", "model.prior.epochs=30").ok()
    monkeypatch.setattr("cardcp.tables.grid.chunk_rows", lambda width: 10)
    call("predict", "run=run", "input=run.csv", "output=out.parquet").ok()
    labels = pd.read_parquet("out.parquet")["label"].tolist()
    assert labels[:10] == [1] * 10 and labels[-10:] == [2.5] * 10
