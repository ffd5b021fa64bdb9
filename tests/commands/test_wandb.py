"""`logger=wandb`, always offline, read back from the files that `wandb sync` would upload."""

import json
import struct
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from cardcp import CardcpError
from cardcp.cli.signals import Stopped
from cardcp.tracking import wandb_runs, wandb_session

BLOCK, HEADER = 32768, 7


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("STATS", "META", "MACHINE_INFO"):
            patch.setenv(f"WANDB_X_DISABLE_{name}", "true")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        for name in ("API_KEY", "DIR", "PROJECT", "RUN_GROUP"):
            patch.delenv(f"WANDB_{name}", raising=False)
        yield
        wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    data, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pieces += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logged(folder):
    """Every start of a wandb run under a folder, oldest first."""
    runs = []
    for path in folder.glob("**/offline-run-*/*.wandb"):
        run = SimpleNamespace(summary={}, history=[], images=list(path.parent.glob("**/*.png")))
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    run.info, run.config = record.run, values(record.run.config.update)
                case "summary":
                    run.summary |= values(record.summary.update)
                case "history":
                    run.history.append(values(record.history.item))
                case "exit":
                    run.code = record.exit.exit_code
        runs.append((path.stat().st_mtime_ns, run))
    return [run for _, run in sorted(runs, key=lambda pair: pair[0])]


def test_each_job_has_its_run_with_config_curves_metrics_and_plots(call, tiny, tmp_path):
    asked = ["-m", *tiny, "alpha=0.1,0.2", "logger=wandb", "logger.project=2026", "logger.tags=[a]"]
    asked.append("logger.details=true")
    call("train", *asked).ok()
    runs, (folder,) = logged(tmp_path), (tmp_path / "runs/diabetes").iterdir()
    assert [run.config["alpha"] for run in runs] == [0.1, 0.2]
    assert len({run.info.run_id for run in runs}) == 2
    assert len({run.info.run_group for run in runs}) == 1 and runs[0].info.run_group
    for run in runs:
        assert (run.info.project, list(run.info.tags), run.code) == ("2026", ["a"], 0)
        assert (run.config["data"]["kind"], run.config["score"]["kind"]) == ("diabetes", "quantile")
        assert run.config["model"]["prior"]["batch_size"] > 0  # resolved
        own = folder / f"calibration/cp-quantile-{run.config['alpha']}"
        for place, key in ((folder, "rmse"), (folder, "crps"), (own, "coverage"), (own, "size")):
            assert run.summary[key] == json.loads((place / "metrics.json").read_text())[key]
        assert run.summary["status"] == "done" and len(run.images) >= 2
        assert {"prior/loss", "prior/step", "diffusion/loss", "diffusion/step"} < {
            key for row in run.history for key in row
        }

    call("train", *asked).ok()
    assert len(logged(tmp_path)) == 2


def test_nothing_of_a_row_or_level_is_sent_unless_asked_for(call, tmp_path):
    random = np.random.default_rng(0)
    clinic, x = random.choice(["Rosewood", "Elmhurst"], 900), random.normal(size=900)
    sure = (x > 0) ^ ((clinic == "Rosewood") & (random.random(900) < 0.5))
    frame = pd.DataFrame({"x": x, "clinic": clinic, "y": np.where(sure, "Measles", "Mumps")})
    frame.to_csv("rows.csv", index=False)
    keys = ["data=table", "data.path=rows.csv", "data.target=y", "data.test=0.3", "model=prior"]
    keys += ["model.prior.epochs=5", "method.by=clinic", "run=run", "logger=wandb"]
    call("train", *keys).ok()
    call("evaluate", "run=run", "logger=wandb").ok()

    def sent():
        files = [path for path in tmp_path.glob("run/wandb/offline-*/**/*") if path.is_file()]
        everything = b"".join(path.read_bytes() for path in files)
        names = {name for name in [*frame.clinic, *frame.y] if name.encode() in everything}
        return names, {path.suffix for path in files} & {".png", ".html"}

    assert sent() == (set(), set())
    summary = logged(tmp_path)[0].summary
    assert summary["method"] == "cp" and {"coverage", "worst_class_coverage"} < summary.keys()
    call("evaluate", "run=run", "logger=wandb", "logger.details=true").ok()
    assert sent() == ({"Rosewood", "Elmhurst", "Measles", "Mumps"}, {".png"})


def test_an_error_that_quotes_a_cell_is_not_sent(call, run, monkeypatch):
    def fail(*_, **__):
        raise CardcpError("Row 3 holds Rosewood.")

    monkeypatch.setattr("cardcp.runs.stages.assess", fail)
    call("evaluate", "run=run", "logger=wandb").refused("Rosewood")
    assert logged(run)[0].summary["reason"] == "CardcpError"


def test_a_diverged_job_is_marked_failed_and_the_others_are_not(call, tiny, tmp_path):
    asked = ["model=prior", "model.prior.lr=0.01,1e12,0.02", "logger=wandb", "logger.group=mine"]
    assert call("train", "-m", *tiny, *asked, "data.calibration=0").code == 1
    runs = logged(tmp_path)
    ends = [(run.summary["status"], run.code, run.info.run_group) for run in runs]
    assert ends == [("done", 0, "mine"), ("failed", 1, "mine"), ("done", 0, "mine")]
    assert "diverged" in runs[1].summary["reason"] and "rmse" not in runs[1].summary


def test_a_resumed_job_keeps_its_name_and_group_and_no_offline_id_repeats(
    call, tiny, tmp_path, monkeypatch
):
    def stop(*_, **__):
        raise Stopped(15)

    asked = [*tiny[:2], "model=prior", "data.calibration=0", "logger=wandb"]
    with monkeypatch.context() as patch:
        patch.setattr(wandb_runs.WandbLogger, "log_metrics", stop)
        assert call("train", *asked).code == 143
    (stopped,) = logged(tmp_path)
    call("train", *asked).ok()
    resumed = logged(tmp_path)[-1]
    assert (stopped.summary["status"], resumed.summary["status"]) == ("stopped", "done")
    assert stopped.info.run_id != resumed.info.run_id  # or one would replace the other on upload
    assert stopped.info.display_name == resumed.info.display_name
    assert stopped.info.run_group == resumed.info.run_group
    call("train", *asked, "overwrite=true").ok()
    assert logged(tmp_path)[-1].info.run_id != resumed.info.run_id
    call("train", *asked, "overwrite=true", "logger.project=other").ok()
    call("train", *asked).ok()  # its last run is of a model that is gone
    assert len({run.info.run_id for run in logged(tmp_path)}) == 5


@pytest.mark.parametrize(("login", "phrase"), [(False, "no wandb login"), (True, "no route")])
def test_with_no_login_or_no_server_it_logs_offline(call, run, monkeypatch, login, phrase):
    """wandb itself stays offline. Only cardcp is told otherwise."""
    init, prompts = wandb.init, []

    def only_offline(**keys):
        if keys["mode"] != "offline":
            raise wandb.errors.CommError("no route")
        return init(**keys)

    monkeypatch.setattr(wandb_session, "configured_mode", lambda: "online")
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: prompts.append(prompt) or login)
    monkeypatch.setattr(wandb, "init", only_offline)
    monkeypatch.setattr(wandb_session, "_unreachable", [])
    ran = call("evaluate", "run=run", "logger=wandb").ok()
    assert phrase in ran.err and "wandb sync" in ran.err and prompts == [False]
    assert "cp-quantile-0.1/coverage" in logged(run)[0].summary


def test_a_name_that_wandb_refuses(call, run):
    call("evaluate", "run=run", "logger=wandb", "logger.project=a/b").refused("under logger")


def test_online_a_resumed_job_continues_its_run(call, run, monkeypatch):
    """wandb itself stays offline. Only cardcp is told otherwise."""
    init = wandb.init
    monkeypatch.setattr(wandb_session, "configured_mode", lambda: "online")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(wandb, "init", lambda resume, **keys: init(**keys | {"mode": "offline"}))
    monkeypatch.setattr(wandb.Run, "offline", False)
    for _ in range(2):
        call("evaluate", "run=run", "logger=wandb").ok()
    assert len({each.info.run_id for each in logged(run)}) == 1


def test_a_server_that_cannot_be_reached_is_tried_once(call, run, monkeypatch):
    tries = []

    def login(**_):
        tries.append(1)
        raise wandb.errors.CommError("no route")

    monkeypatch.setattr(wandb_session, "configured_mode", lambda: "online")
    monkeypatch.setattr(wandb_session, "_unreachable", [])
    monkeypatch.setattr(wandb, "login", login)
    call("evaluate", "-m", "run=run", "n_samples=20,30", "logger=[csv,wandb]").ok()
    assert len(tries) == 1 and len(logged(run)) == 2
