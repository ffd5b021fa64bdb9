"""From a user's own table to predictions."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml

from cardcp import load

SHORT = ["model.prior.epochs=5", "model.diffusion.epochs=4", "n_samples=100"]
TABLE = ["data=table", "data.path=houses.csv", *SHORT]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def original(call_in, houses, tmp_path_factory):
    folder = tmp_path_factory.mktemp("houses")
    houses().to_csv(folder / "houses.csv", index=False)
    keys = *TABLE[:2], "model.prior.epochs=25", *SHORT[1:], "data.target=price", "run=run"
    err = call_in(folder, "train", *keys).ok().err
    (folder / "houses.csv").unlink()
    return folder / "run", err


@pytest.fixture
def run(original, houses, tmp_path):
    """A run that has moved and whose data is gone, beside 60 new rows."""
    houses(60, seed=1).to_csv(tmp_path / "new.csv", index=False)
    return shutil.copytree(original[0], tmp_path / "run")


def test_it_says_how_it_understood_the_file(original):
    lines = dict(line.split(maxsplit=1) for line in original[1].splitlines() if line)
    for subject, words in {
        "id": "identifier",
        "age": "missing",
        "town": "40 levels",
        "sold": "date",
        "price": "target",
        "Task": "regression",
        "Rows": "216 train, 54 calibrate, 30 test",
    }.items():
        assert words in lines[subject]
    metrics = read(original[0] / "metrics.json")
    assert metrics["rmse"] < 0.6 * metrics["constant_rmse"]


def test_load_in_a_new_process_agrees_with_predict(call, run, tmp_path):
    keys = ["input=new.csv", "keep=[id,price]", "quantiles=[0.25,0.5]"]
    assert "60 rows to predictions.csv" in call("predict", "run=run", *keys).ok().out
    code = (
        "import cardcp, numpy, pandas; m, x = cardcp.load('run'), pandas.read_csv('new.csv');"
        "q = m.predict_quantiles(x, [0.25, 0.5]);"
        "numpy.save('a', numpy.c_[m.predict(x), m.predict_interval(x), q, m.novelty(x).p_value])"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    written = pd.read_csv(tmp_path / "predictions.csv")
    assert list(written)[:-2] == ["id", "price", "mean", "lower", "upper", "q_0.25", "q_0.5"]
    assert written.id.tolist() == pd.read_csv(tmp_path / "new.csv").id.tolist()
    np.testing.assert_allclose(written.iloc[:, 2:-1], np.load(tmp_path / "a.npy"), rtol=1e-10)
    assert written.price.between(written.lower, written.upper).mean() > 0.75


def test_a_row_gets_the_same_answer_in_any_file(call, run, houses, tmp_path):
    new = houses(60, seed=1)
    call("predict", "run=run", "input=new.csv", "output=a.csv").ok()
    turned = new.drop(columns=["id", "price"]).iloc[::-1, ::-1].assign(extra="x")
    turned.to_csv("b.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    turned.to_excel("b.xlsx", index=False)
    turned.to_parquet("b.parquet")
    turned.tail(1).to_csv("one.csv", index=False)
    for name in ("b.csv", "b.xlsx", "b.parquet", "one.csv"):
        call("predict", "run=run", f"input={name}", "output=out.parquet").ok()
        found = pd.read_parquet("out.parquet")[::-1].reset_index(drop=True)
        expected = pd.read_csv("a.csv")[: len(found)]
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-9)


def test_unseen_levels_gaps_and_no_rows(call, run, houses):
    odd = houses(3).assign(kind=["yurt", None, "flat"], area=[np.nan, 1e12, 80], sold=None)
    odd.to_csv("odd.csv", index=False)
    call("predict", "run=run", "input=odd.csv").ok()
    written = pd.read_csv("predictions.csv")
    assert len(written) == 3 and np.isfinite(written.iloc[:, :-1].to_numpy()).all()
    assert written.novelty.max() < 0.05 and written.novelty_column[1] == "area"
    odd[:0].to_csv("odd.csv", index=False)
    call("predict", "run=run", "input=odd.csv").ok()
    assert pd.read_csv("predictions.csv").shape == (0, 5)


def test_a_failure_loses_nothing(call, run, houses, tmp_path, contents):
    (tmp_path / "out.csv").write_text("older")
    houses().drop(columns=["area", "town"]).to_csv("few.csv", index=False)
    houses().assign(area=[*[1.5] * 299, "large"]).to_csv("late.csv", index=False)
    (tmp_path / "link.csv").symlink_to("new.csv")
    before, replacing = contents(tmp_path), ("output=out.csv", "overwrite=true")
    call("predict", "run=run", "input=few.csv", *replacing).refused("'area'", "'town'")
    call("predict", "run=run", "input=late.csv", *replacing).refused("line 301", "large")
    call("predict", "run=run", "input=new.csv", "output=link.csv").refused("never overwritten")
    call("predict", "run=run", "input=new.csv", "output=out.txt").refused(".parquet")
    call("predict", "run=run", "input=new.csv", "alpha=0.5").refused("cardcp-calibrate")
    call("predict", "run=run").refused("input=")
    assert contents(tmp_path) == before


def test_a_model_in_use_is_checked_and_recalibrated(call, run, houses, tmp_path):
    dearer = [houses(200, seed).eval("price = 2 * price") for seed in (2, 3)]
    dearer[0].to_csv("this year.csv", index=False), dearer[1].to_parquet("next.parquet")
    own = read(run / "metrics.json")
    assert "Coverage is too low" in call("evaluate", "run=run", "input=this year.csv").ok().out
    (checked,) = run.glob("evaluation/this_year-*/metrics.json")
    assert read(checked)["n_test"] == 200 and read(run / "metrics.json") == own

    printed = call("calibrate", "run=run", "input=this year.csv").ok().out
    assert "several calibrations" in call("predict", "run=run", "input=new.csv").ok().err
    keys = printed.split("cardcp-predict ")[1].split()[:2]
    call("predict", *keys, "input=new.csv").ok()
    assert "no test of it" in call("evaluate", *keys, "input=this year.csv").ok().err
    call("evaluate", *keys, "input=next.parquet").ok()
    (checked,) = run.glob("evaluation/next-*/calibration/*/metrics.json")
    assert 0.82 < read(checked)["coverage"] < 0.97 and read(checked)["n_calibration"] == 200
    assert "next.parquet" in (run / "report.html").read_text()


def test_training_rows_never_set_a_level(call, run, houses):
    houses().to_csv("all.csv", index=False)
    call("calibrate", "run=run", "input=all.csv").refused("trained on about 2", "of these 300")
    assert not [*run.glob("calibration/cp-quantile-0.1-*")]
    assert "flatters" in call("evaluate", "run=run", "input=all.csv").ok().err


def test_without_a_calibration_it_warns(call, run):
    shutil.rmtree(run / "calibration")
    assert "nothing is guaranteed" in call("predict", "run=run", "input=new.csv").ok().err
    with pytest.warns(UserWarning, match="nothing is guaranteed"):
        load(run)


@pytest.mark.plots
def test_text_stays_text(call, houses, tmp_path):
    target, labels = "=<script>${oc.env:HOME}, Größe", ["=1+1", "<script>", "${oc.env:HOME}, b"]
    frame = houses().rename(columns={"kind": target, "area": "[bold]a (m²)", "id": "@id"})
    frame[target] = frame[target].map(dict(zip(["flat", "terrace", "villa"], labels, strict=True)))
    frame.assign(**{"@id": "=" + frame["@id"]}).to_csv(path := "<script> ${x}, é.csv", index=False)
    keys = [f"data.path={path}", f"data.target={target}", "data.ignore=[[bold]a (m²)]"]
    err = call("train", "data=table", *keys, *SHORT, "model.prior.epochs=25", "run=run").ok().err
    assert target in err and "[bold]a (m²)" in err and path in err
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["data"]["target"], config["data"]["ignore"]) == (target, ["[bold]a (m²)"])
    assert "<script" not in (tmp_path / "run/report.html").read_text()
    call("calibrate", "run=run").ok()
    call("predict", "run=run", f"input={path}", "keep=@id").ok()
    rows = list(csv.reader((tmp_path / "predictions.csv").read_text("utf-8-sig").splitlines()))
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row)
    assert {row[1] for row in rows[1:]} == {"'=1+1", *labels[1:]}
    assert {label for row in rows[1:] for label in json.loads(row[2])} == set(labels)


@pytest.mark.plots
@pytest.mark.parametrize(
    ("change", "target", "said"),
    [
        (lambda f: f[["area", "price"]], "price", "calibration rows"),
        (lambda f: f.assign(area=5, kind="flat"), "price", "intervals"),
        (lambda f: f.assign(price=7.5), "price", "same in every row"),
        (lambda f: f.assign(kind=["yurt", *["flat", "villa"] * 14, "flat"]), "kind", "sets"),
        (lambda f: f.assign(price=[np.nan, *f.price[1:]]), "price", "1 of 30 rows lack a target"),
    ],
)
def test_thirty_rows(call, houses, change, target, said):
    change(houses(30)).to_csv("houses.csv", index=False)
    ran = call("train", *TABLE, f"data.target={target}", "run=run").ok()
    assert said in ran.out + ran.err
    call("predict", "run=run", "input=houses.csv").ok()
    assert pd.read_csv("predictions.csv").notna().all(axis=None)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ([], "Choose from: id, area"),
        (["data.target=prise"], "Did you mean price?"),
        (["data.target=id"], "identifier"),
        (["data.target=kind", "data.task=regression"], "needs numbers"),
        (["data.target=price", "data.group=kind"], "3 groups"),
        (["data.target=price", "data.time=age"], "rows lack"),
        (["data.target=price", "data.time=kind"], "dates or numbers"),
        (["data.target=price", "data.test=0.99"], "left for training"),
    ],
)
def test_what_cannot_work_is_refused(call, houses, tmp_path, keys, said):
    houses().to_csv("houses.csv", index=False)
    call("train", *TABLE, *keys).refused(said)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("key", "said"), [("group=town", "new groups"), ("time=sold", "by time")])
def test_other_splits_say_what_coverage_means(call, houses, key, said):
    houses().to_csv("houses.csv", index=False)
    assert said in call("train", *TABLE, "data.target=price", f"data.{key}").ok().out


def test_with_groups_ncp_gives_way_and_splits_of_other_sizes_are_averaged(call, houses, tmp_path):
    houses(150).to_csv("houses.csv", index=False)
    keys = "data.target=price", "data.group=town", "method=ncp", "method.k=20", "model=prior"
    sizes = "data.split=0,1,2", "model.prior.batch_size=4", "data.calibration=0.3"
    brief = "+trainer.max_steps=1", "model.prior.tiles=false"  # only the settings matter here
    assert "its own group" in call("train", "-m", *TABLE[:2], *keys, *sizes, *brief).ok().out
    configs = [yaml.safe_load(p.read_text()) for p in tmp_path.glob("runs/*/*/config.yaml")]
    assert len({config["model"]["prior"]["epochs"] for config in configs}) > 1
    call("report").ok()
    assert pd.read_csv("runs/report.csv")[["model", "runs"]].values.tolist() == [["prior", 3]]


@pytest.mark.parametrize("model", ["ensemble", "mc_dropout", "gcds", "pbp"])
def test_a_baseline_is_calibrated_saved_and_used_like_any_model(call, houses, run, model):
    houses().to_csv("houses.csv", index=False)
    keys = *TABLE, "data.target=price", f"model={model}", "model.prior.epochs=2"
    assert "f_φ" not in call("train", *keys, "run=own", "method=ncp", "method.k=20").ok().out
    call("predict", "run=own", "input=new.csv").ok()
    np.testing.assert_allclose(
        load("own").predict_interval(pd.read_csv("new.csv")),
        pd.read_csv("predictions.csv")[["lower", "upper"]],
    )
    call("train", *keys, "model.prior.from=run").refused("has no f_φ")
    call("train", *TABLE, "data.target=price", "model.prior.from=own").refused("has no f_φ")


def test_a_tilde_and_accents_in_the_datas_path(call, houses, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    houses().rename(columns={"price": "Größe"}).to_csv("données.csv", index=False)
    keys = "data=table", "data.path=~/données.csv", "data.target=Größe", "model=prior", SHORT[0]
    assert "données, model prior" in call("train", *keys).ok().out


def test_a_run_in_hydras_quotes_still_chooses_its_data(call, houses):
    houses().to_csv("houses.csv", index=False)
    call("train", *TABLE[:3], "data.target=price", "model=prior", SHORT[0], "run=my run").ok()
    call("evaluate", "run='my run'", "data.target=price").ok()


def test_several_targets_and_a_prior_from_another_run(call, houses, tmp_path):
    houses().to_csv("houses.csv", index=False)
    keys = [*TABLE, "data.target=[price,area]"]
    call("train", *keys[:3], keys[-1], "model=prior", "run=prior").ok()
    assert "Prior" not in call("train", *keys, "model.prior.from=prior", "run=a", "seed=1").ok().err
    assert (
        read(tmp_path / "a/metrics.json")["prior_rmse"]
        == read(tmp_path / "prior/metrics.json")["rmse"]
    )
    call("train", *keys, "model.prior.from=prior", "data.split=1").refused("held-out rows")
    call("train", *keys, "model.prior.from=prior", "model.prior.lr=1").refused("model.prior.lr")
    call("predict", "run=a", "input=houses.csv").ok()
    ends = ("mean", "lower", "upper")
    assert list(pd.read_csv("predictions.csv"))[:-2] == [
        f"{e}_{t}" for t in ("price", "area") for e in ends
    ]


def test_a_changed_group_column_is_other_data(call, houses):
    houses().to_csv("houses.csv", index=False)
    call("train", *TABLE[:3], "model=prior", "data.target=price", "data.group=town", "run=run").ok()
    houses().assign(town=lambda f: f.town.shift(1, fill_value="x")).to_csv(
        "houses.csv", index=False
    )
    call("calibrate", "run=run", "alpha=0.2").refused("rows have changed")


def test_python_reads_a_frame_as_the_training_file_was_read(call, houses):
    frame = houses().fillna(-999).assign(code=lambda f: "0" + f.town.str[5:].str.zfill(3))
    frame.to_csv("houses.csv", index=False, date_format="%d/%m/%Y")
    call("train", *TABLE, "data.target=garden", "data.missing=[-999]", "run=run").ok()
    call("predict", "run=run", "input=houses.csv").ok()
    model, frame, written = load("run"), pd.read_csv("houses.csv"), pd.read_csv("predictions.csv")
    assert frame.code.dtype == int  # pandas has dropped the zeros
    np.testing.assert_allclose(model.predict_proba(frame), written[["p_False", "p_True"]])
    row = frame[frame.sold.str.match("0[1-5]/0[6-9]")][:1]
    np.testing.assert_allclose(model.predict_proba(row)[:, 1], written.p_True[row.index])
    assert model.score(frame, frame.garden) == (written.label == frame.garden).mean()
    call("evaluate", "run=run", "input=houses.csv").ok()
    frame.to_csv("copy.csv")
    call("predict", "run=run", "input=copy.csv", "output=houses.csv").refused("training data")


def test_logits_are_predicted_without_labels(call):
    random = np.random.default_rng(0)
    logits = 3 * random.normal(size=(400, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    np.savez("scores.npz", logits=logits, labels=labels), np.savez("new.npz", logits=logits[:9])
    call("calibrate", "data=logits", "data.path=scores.npz", "run=run").ok()
    call("predict", "run=run", "input=new.npz").ok()
    sets = [sorted(json.loads(each)) for each in pd.read_csv("predictions.csv")["set"]]
    assert sets == [row.nonzero()[0].tolist() for row in load("run").predict_set(logits[:9])]
    np.savez("new.npz", logits=logits[:9, ::-1], classes=[2, 1, 0])
    call("predict", "run=run", "input=new.npz", "output=turned.csv").ok()
    pd.testing.assert_frame_equal(pd.read_csv("turned.csv"), pd.read_csv("predictions.csv"))
    assert "400 rows of scores.npz" in call("evaluate", "run=run", "input=scores.npz").ok().out
