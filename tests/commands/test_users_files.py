"""The commands remove or replace only what they wrote, and a kill leaves a whole run."""

import errno
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import yaml
from calling import SMALLEST
from sklearn.datasets import load_diabetes

from cardcp import files, load

STORED = Path(__file__).resolve().parents[1] / "stored"
PREDICT = "predict", "run=run", "input=new.csv"
MINE = [
    *("notes.txt", "logs/mine.csv", "model/mine.pkl", "cache/mine.npy", "checkpoints/mine.ckpt"),
    *("checkpoints/prior/best.ckpt", "evaluation/notes.md", "evaluation/mine/metrics.json"),
    *("calibration/labels.csv", "calibration/mine/metrics.json", "earlier/1/notes.txt"),
    "calibration/cp-quantile-0.1/notes.txt",
]


@pytest.fixture(scope="module")
def trained(call_in, tmp_path_factory):
    """Takes the place of the shared one, since these tests train it again and again."""
    folder = tmp_path_factory.mktemp("trained")
    call_in(folder, "train", "data=diabetes", *SMALLEST, "run=run").ok()
    return folder / "run"


@pytest.fixture
def rows(tmp_path):
    frame = load_diabetes(as_frame=True, scaled=False).frame[:40].assign(age=lambda f: f.age + 0.5)
    frame.rename(columns={"target": "progression"}).to_csv(tmp_path / "new.csv", index=False)
    return frame.drop(columns="target")


def add_mine(folder):
    for name in MINE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine(folder):
    return [name for name in MINE if (folder / name).read_text() == "mine"]


def hidden(folder):
    return sorted(path.name for path in folder.glob(".*"))


@pytest.mark.parametrize(
    "output", ["new.csv", "x/../new.csv", "soft.csv", "hard.csv", "up/new.csv"]
)
def test_the_input_is_never_replaced(call, run, rows, output):
    Path("soft.csv").symlink_to("new.csv"), Path("hard.csv").hardlink_to("new.csv")
    Path("up").symlink_to(".")
    before = Path("new.csv").read_bytes()
    call(*PREDICT, f"output={output}", "overwrite=true").refused("never overwritten")
    assert Path("new.csv").read_bytes() == before and not Path("x").exists()


@pytest.mark.parametrize("ending", ["csv", "tsv", "parquet"])
def test_predict_replaces_only_its_own_unchanged_output(call, run, rows, tmp_path, ending):
    out = Path(f"out.{ending}")
    call(*PREDICT, f"output={out}").ok()
    out.chmod(0o600)
    call(*PREDICT, f"output={out}", "quantiles=0.5").ok()
    assert b"q_0.5" in out.read_bytes() and out.stat().st_mode & 0o777 == 0o600
    if ending == "parquet":  # the same columns and size, and one other number
        pd.read_parquet(out).replace(pd.read_parquet(out).iloc[0, 0], 1.0).to_parquet(out)
    else:
        out.write_text(re.sub(r"\n\d", "\n0", out.read_text(), count=1))
    edited = out.read_bytes()
    for name in (out, f"x/../{out}"):
        call(*PREDICT, f"output={name}").refused("exists", "overwrite=true")
    assert out.read_bytes() == edited
    call(*PREDICT, f"output={out}", "overwrite=true").ok()
    assert out.read_bytes() != edited and hidden(tmp_path) == []


def test_a_moved_project_keeps_its_tables_and_knows_its_outputs(call, houses, monkeypatch):
    Path("project").mkdir(), monkeypatch.chdir("project")
    for seed, name in enumerate(["train", "labels", "new"]):
        houses(seed=seed).rename(columns={"price": "mean"}).to_csv(f"{name}.csv", index=False)
    call(
        "train", "data=table", "data.path=train.csv", "data.target=mean", *SMALLEST, "run=run"
    ).ok()
    call("calibrate", "run=run", "input=labels.csv").ok()
    call(*PREDICT).ok()
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    for name in ("train.csv", "labels.csv", "run/logs/prior.csv"):
        before = Path(name).read_bytes()
        call(*PREDICT, f"output={name}").refused("overwrite=true")
        assert Path(name).read_bytes() == before
    call(*PREDICT, "keep=id").ok()


def test_a_file_that_appears_during_the_prediction_is_kept(call, run, rows, monkeypatch):
    monkeypatch.setattr("cardcp.tables.writer._as_text", lambda s: [str(Path("a.csv").touch())])
    call(*PREDICT, "output=a.csv").refused("a.csv exists")
    assert Path("a.csv").read_text() == ""


def test_the_next_predict_removes_a_killed_ones_file_but_no_live_ones(
    call, fork, run, rows, tmp_path
):
    pd.concat([rows] * 5000).to_csv("long.csv", index=False)
    child = fork("predict", "run=run", "input=long.csv", "output=long_out.csv")
    while child.is_alive() and not list(tmp_path.glob(".*.tmp")):
        time.sleep(0.01)
    os.kill(child.pid, signal.SIGSTOP)  # it lives, and cannot finish
    live = hidden(tmp_path)
    call(*PREDICT).ok()
    assert live and hidden(tmp_path) == live
    child.kill(), child.join(300)
    call(*PREDICT).ok()
    assert hidden(tmp_path) == [] and not Path("long_out.csv").exists()


@pytest.mark.parametrize("name", ["model/mine.pkl", "model/model.json", "metrics.json"])
def test_files_put_into_a_failed_run_are_kept(call, name):
    command = "train", "data=diabetes", *SMALLEST, "run=run"
    failing = *command, "model.prior.lr=1e15"
    call(*failing).refused("diverged")
    Path("run/model").mkdir(), Path("run", name).write_text("mine")
    assert call(*failing).code == 1
    ran = call(*command)
    assert Path("run", name).read_text() == "mine"
    if name.endswith(".json"):
        ran.refused(name, "Move or rename")
    else:
        assert "already trained" not in ran.ok().out and load("run").calibration_


def test_a_folder_of_the_users_is_no_run_by_any_path(call, tiny):
    Path("mine").mkdir(), Path("mine/metrics.json").write_text("mine")
    call("train", *tiny, "run=x/../mine").refused("holds files, but no run")
    assert [path.name for path in Path("mine").iterdir()] == ["metrics.json"]


@pytest.mark.parametrize("version", [1, 2, None])
def test_overwrite_keeps_the_users_files_and_no_old_result(call, run, contents, version):
    if version:
        shutil.rmtree(run), shutil.copytree(STORED / f"{version}/run", run)
    before = {*contents(run), "report.html"}
    add_mine(run)
    call("calibrate", "run=run", "alpha=0.3").ok(), call("evaluate", "run=run", "n_samples=30").ok()
    call("calibrate", "run=run", "overwrite=true").ok()
    assert mine(run) == MINE
    assert "Prior" in call("train", "run=run", "overwrite=true").ok().err
    assert mine(run) == MINE and {*contents(run)} == before | {*MINE}
    assert load(run).calibration_ == "cp-quantile-0.1"
    assert "Warning" not in call("report", "runs=run").ok().err


def test_calibrating_again_keeps_files_in_its_folder_and_among_its_checks(call, run, rows):
    call("evaluate", "run=run", "input=new.csv").ok()
    (check,) = run.glob("evaluation/*/calibration/*")
    (check / "notes.txt").write_text("mine"), add_mine(run)
    call("calibrate", "run=run", "overwrite=true").ok()
    assert [path.name for path in check.iterdir()] == ["notes.txt"]
    call("calibrate", "run=run", "name=mine", "overwrite=true").refused("Move or rename")
    assert mine(run) == MINE


def test_a_kill_inside_overwrite_leaves_the_old_run_or_the_new(call, run, rows, monkeypatch):
    add_mine(run)
    kills, command = [], ("train", "overwrite=true", "seed=1", "alpha=0.2")

    def copying(step):
        def after_a_copy(*args, **keys):
            if Path(args[0]).absolute().is_relative_to(run):
                skipped = shutil.ignore_patterns("*lease*")  # this process still lives
                kills.append(shutil.copytree(run, f"killed/{len(kills)}", ignore=skipped))
            return step(*args, **keys)

        return after_a_copy

    def answer(folder):
        return load(folder).predict_interval(rows[:2]).tolist()

    old = answer(run)
    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "link"):
            patch.setattr(os, name, copying(getattr(os, name)))
        call(*command, "run=run").ok()
    found = [[old, answer(run)].index(answer(each)) for each in kills]
    assert found == sorted(found) and {*found} == {0, 1}
    switch = found.index(1)
    for each in (kills[1], kills[switch - 1], kills[switch + 9], kills[-9]):
        call(*command, f"run={each}").ok()
        assert yaml.safe_load(Path(each, "config.yaml").read_text())["data"]["kind"] == "diabetes"
        assert answer(each) == answer(run) and mine(Path(each)) == MINE
        assert hidden(Path(each)) == [".cardcp.lock"]


def test_an_overwrite_whose_calibration_fails_keeps_the_old_run(call, run, contents, monkeypatch):
    before = contents(run)
    monkeypatch.setattr("cardcp.runs.stages.assess", lambda *_: open("absent"))  # noqa: PTH123, SIM115
    assert call("train", "run=run", "overwrite=true", "seed=1").code == 1
    assert before.items() <= contents(run).items()


def test_the_report_replaces_only_its_own_unchanged_tables(call, run, rows, tmp_path):
    call("report", "runs=.").ok(), call("report", "runs=.").ok()
    Path("report.tex").write_text(edited := Path("report.tex").read_text() + "% mine")
    call("report", "runs=.").refused("report.tex exists", "overwrite=true")
    call(*PREDICT).ok()
    for name in ("new.csv", "x/../new.csv", "predictions.csv"):
        call("report", "runs=.", f"output={name}").refused("exists")
    call("report", "runs=.", "output=x/../run/report.html").refused("own report")
    assert Path("report.tex").read_text() == edited and hidden(tmp_path) == []
    call("report", "runs=.", "overwrite=true").ok()
    assert "% mine" not in Path("report.tex").read_text()


@pytest.mark.parametrize("holder", ["none", "here", "elsewhere", "unrecorded"])
def test_a_dead_commands_lock_is_taken_over_without_flock(call, run, monkeypatch, holder):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock), monkeypatch.setattr(files, "LEASE_SECONDS", 1)
    lease = run / files.LEASE
    if holder in ("here", "elsewhere"):
        code = "import os, socket; " + "socket.gethostname = lambda: 'node2'; " * (holder != "here")
        code += "from cardcp import files; files.LEASE_SECONDS = 1; "
        code += f"held = files.lease({str(lease)!r}); held.acquire(); os._exit(0)"
        subprocess.run([sys.executable, "-c", code], check=True)
        assert ("node2" in lease.read_text()) == (holder == "elsewhere")
    elif holder == "unrecorded":
        lease.touch()
    assert "already trained" in call("train", "run=run").ok().out and not lease.exists()
