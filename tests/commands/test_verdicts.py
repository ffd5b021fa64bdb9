"""What a run says of the rows that it fails, of groups, and of a constant guess."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from cardcp.report.formats import number

TABLE = ["data=table", "data.path=rows.csv", "data.target=y", "run=run", "model=prior"]
TABLE += ["model.prior.members=2", "model.prior.tiles=false", "model.prior.trees=false"]
QUICK = [*TABLE, "model.prior.epochs=6"]
MEMORISING = [*TABLE, "model.prior.epochs=25"]


def page():
    return html.unescape(Path("run/report.html").read_text(encoding="utf-8"))


def headline():
    return re.search("<h2>(.*?)</h2>", page())[1]


def write(name="rows.csv", **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


def patients(numbers, visits=8, seed=0):
    """A patient's own level shows in no input, but the height and weight tell who it is."""
    own = np.random.default_rng(0).normal(size=(1000, 3))[numbers := np.repeat(numbers, visits)]
    dose, noise = np.random.default_rng(seed + 1).normal(size=(2, len(numbers)))
    y = dose + 3 * own[:, 0] + 0.2 * noise
    return {"patient": numbers, "height": own[:, 1], "weight": own[:, 2], "dose": dose, "y": y}


def test_a_rare_class_is_named_with_the_key_that_mends_it(call):
    random = np.random.default_rng(0)
    x = random.normal(size=4000)
    write(x=x, y=np.where(x + random.normal(size=4000) > 2.66, "default", "repaid"))
    said = call("train", *QUICK, "data.test=0.25").ok().out
    assert "Coverage fails for the class default" in said and "method=classwise" in said
    assert headline().startswith("Coverage fails for the class default")
    assert "Coverage holds" not in page()
    assert "fails" not in call("calibrate", "run=run", "method=classwise").ok().out
    assert headline().startswith("Coverage holds")


def test_a_segment_is_named_with_the_key_that_mends_it(call):
    random = np.random.default_rng(0)
    region, x = random.choice(list("ABCDEFGH"), 3000), random.normal(size=3000)
    write(x=x, region=region, y=x + random.normal(size=3000) * np.where(region == "C", 6, 1))
    said = call("train", *QUICK, "data.test=0.25").ok().out
    assert "fails for rows where region is C" in said and "method.by=region" in said
    assert "region is C" in headline()
    assert "fails" not in call("calibrate", "run=run", "method.by=region").ok().out


def test_a_split_by_time_allows_for_errors_that_came_before_the_calibration_rows(call):
    random, day = np.random.default_rng(0), np.arange(2000)
    stormy = (day >= 1800) | ((day >= 1080) & (day < 1260))  # the test rows, and a training period
    x, noise = random.normal(size=(2, 2000))
    write(x=x, day=day, y=x + noise * np.where(stormy, 2, 0.5))
    keys = "data.time=day", "data.ignore=[day]"
    assert "at least that of 5 past periods" in call("train", *QUICK, *keys).ok().out
    (path,) = Path("run/calibration").glob("*/metrics.json")
    assert json.loads(path.read_text())["coverage"] == pytest.approx(0.9, abs=0.07)


def test_the_latest_period_is_named_and_the_constant_is_the_training_rows(call):
    random = np.random.default_rng(0)
    x, day = random.normal(size=3000), np.arange(3000)
    x += 4 * (day >= 1680)  # from the first calibration row on
    noise = random.normal(size=3000) * np.select([day >= 2910, day >= 2100], [8, 0.5], 1)
    y = np.where(day < 1680, 0, 5) + noise
    write(x=x, day=pd.Timestamp("2015-01-01") + pd.to_timedelta(day, "D"), y=y)
    said = call("train", *QUICK, "data.time=day", "data.test=0.3").ok().out
    assert "fails for the latest period, where day ≥ 202" in said and "method=online" in said
    assert "latest period" in headline()
    error = np.median(abs(y[2100:] - np.median(y[:1680])))
    assert f"middle value of the training rows is off by {number(error)}" in page()

    write("new.csv", x=x[:200], day="2024-01-01", y=y[:200] + 100)
    call("evaluate", "run=run", "input=new.csv").ok()
    (found,) = Path("run/evaluation").glob("*/metrics.json")
    error = np.mean((y[:200] + 100 - y[:1680].mean()) ** 2) ** 0.5
    assert json.loads(found.read_text())["constant_rmse"] == pytest.approx(error)


def test_ordinary_categories_and_chance_raise_no_alarm(call):
    random = np.random.default_rng(0)
    region, month, age, state = (random.integers(0, k, 3000) for k in (5, 12, 80, 50))
    y = region + np.sin(month) + np.sin(age / 10) + state % 3 + random.normal(size=3000)
    states = [f"state {k}" for k in state]
    write(id=range(3000), region_id=region, month=month, age=age, state=states, y=y.round())
    ran = call("train", *QUICK, "data.test=0.3").ok()
    assert not re.search("fails|like a group|duplicate|Group check", ran.out + ran.err)
    assert headline().startswith("Coverage holds")


@pytest.mark.parametrize("form", ["text", "number", "unnamed", "ignored"])
def test_a_repeating_id_is_called_a_group(call, form):
    columns, name = patients(range(100)), "chart" if form == "unnamed" else "patient_id"
    ids = columns.pop("patient")
    write(**{name: [f"P{k}" for k in ids] if form == "text" else ids}, **columns)
    ignoring = [f"data.ignore={name}", "model.prior.tiles=true"]  # they learn height and weight
    said = call("train", *MEMORISING, *ignoring * (form == "ignored")).ok().out
    found = re.search(rf"{name} looks like a group.* covered ([\d.]+)%.*data.group={name}", said)
    assert found and float(found[1]) < 75
    assert f"{name} looks like a group" in headline()


def test_two_ranks_check_the_groups_together(call):
    write(**patients(range(60)))
    call("train", *QUICK, "trainer=ddp_cpu").ok()
    assert "patient looks like a group" in page()


def test_duplicates_on_both_sides_of_the_split_are_named(call):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 12)).repeat(5, 0)
    write(**{f"x{j}": x[:, j] for j in range(12)}, y=x[:, 0] + random.normal(size=200).repeat(5))
    said = call("train", *MEMORISING).ok().out
    assert float(re.search(r"duplicate rows.* covered ([\d.]+)%", said)[1]) < 75
    assert "duplicate rows" in headline()


def test_a_few_duplicates_are_mentioned_and_fail_nothing(call):
    random = np.random.default_rng(0)
    x, rows = random.normal(size=(2, 1000)), np.r_[:1000, :150]
    write(x=x[0, rows], y=x.sum(0)[rows])
    said = call("train", *QUICK, "data.test=0.4").ok().out
    assert float(re.search(r"duplicate rows.* covered ([\d.]+)%", said)[1]) > 83
    assert headline().startswith("Coverage holds") and "duplicate rows" in page()


def test_later_rows_of_training_patients_do_not_calibrate(call):
    def visits(name, numbers, seed):
        columns = patients(numbers, seed=seed)
        write(name, **columns | {"patient": [f"Patient{k}" for k in columns["patient"]]})

    visits("rows.csv", range(100), 0)
    call("train", *QUICK, "data.group=patient").ok()
    assert b"Patient" not in Path("run/trained_on.safetensors").read_bytes()
    visits("later.csv", range(100), 1)
    said = call("calibrate", "run=run", "input=later.csv", "name=later").ok().err
    assert "calibration rows are of groups that the model trained on" in said
    made = json.loads(Path("run/calibration/later/metrics.json").read_text())
    assert 8 * 26 <= made["n_calibration"] <= 8 * 28
    assert "flatters" in call("evaluate", "run=run", "input=later.csv").ok().err
    visits("new.csv", range(100, 150), 2)
    assert "groups" not in call("calibrate", "run=run", "input=new.csv").ok().err
    pd.read_csv("new.csv").drop(columns="patient").to_csv("bare.csv", index=False)
    assert "no column patient" in call("calibrate", "run=run", "input=bare.csv").ok().err


def test_a_users_own_metric_is_shown_as_text(call):
    random = np.random.default_rng(0)
    write(x=random.normal(size=100), y=random.normal(size=100))
    call("train", *QUICK).ok()
    path, name = Path("run/metrics.json"), "[red]<i>mae"
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: 1.25, "shares": [1, 2]}))
    assert re.search(rf"{re.escape(name)} +1.250", call("train", *QUICK).ok().out)
    assert name in page() and "<i>" not in Path("run/report.html").read_text(encoding="utf-8")


def test_a_calibrations_folder_holds_no_salary(call):
    random = np.random.default_rng(0)
    salary = random.lognormal(11, 1, 269).round()
    write(salary=salary[:228], y=random.normal(size=228))
    write("new.csv", salary=salary[228:], y=random.normal(size=41))
    call("train", *QUICK).ok()
    call("calibrate", "run=run", "input=new.csv").ok()
    files = [*Path("run/calibration").glob("*/*.safetensors")]
    values = np.concatenate([v.ravel() for path in files for v in load_file(path).values()])
    assert len(files) == 4 and not np.isin(values, salary).any()
