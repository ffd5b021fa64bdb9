"""`logger=wandb`, always offline, read back from the files that `wandb sync` would upload."""

import json
import struct
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

from cardcp import CardcpError
from cardcp.cli.signals import Stopped
from cardcp.tracking import wandb_runs

BLOCK, HEADER = 32768, 7
SHORT = ["model.prior.epochs=2", "model.prior.tiles=false", "model.prior.trees=false"]
PRIOR = ["data=diabetes", "model=prior", *SHORT, "data.calibration=0", "logger=wandb"]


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
        run = SimpleNamespace(summary={}, history=[], tables={})
        for file in path.parent.glob("files/media/table/tables/*.table.json"):
            table = json.loads(file.read_text())
            run.tables[file.name.split("_")[0]] = pd.DataFrame(
                table["data"], None, table["columns"]
            )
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


def test_each_job_has_its_run_with_config_curves_metrics_and_tables(call, tmp_path):
    asked = ["-m", "data=diabetes", *SHORT, "model.diffusion.epochs=1", "n_samples=20"]
    asked += ["alpha=0.1,0.2", "logger=wandb", "logger.project=2026", "logger.tags=[a]"]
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
        for place, table, key in (
            (folder, "evaluation", "rmse"),
            (folder, "evaluation", "crps"),
            (own, "calibrations", "coverage"),
            (own, "calibrations", "size"),
        ):
            stored = json.loads((place / "metrics.json").read_text())[key]
            assert run.summary[key] == run.tables[table][key].item() == stored
        assert run.tables["calibrations"]["name"].item() == own.name
        assert run.summary["status"] == "done"
        for stage in ("prior", "diffusion"):  # the second job reused the model
            curve = [row for row in run.history if f"{stage}/loss" in row]
            stored = pd.read_csv(folder / f"logs/{stage}.csv")
            assert [row[f"{stage}/loss"] for row in curve] == pytest.approx([*stored.loss])
            assert [row["trainer/global_step"] + 1 for row in curve] == [*stored.step]

    call("train", *asked).ok()
    assert len(logged(tmp_path)) == 2


def test_nothing_of_a_row_or_level_is_sent_unless_asked_for(call, tmp_path):
    random = np.random.default_rng(0)
    clinic, x = random.choice(["Rosewood", "Elmhurst"], 900), random.normal(size=900)
    sure = (x > 0) ^ ((clinic == "Rosewood") & (random.random(900) < 0.5))
    frame = pd.DataFrame({"x": x, "clinic": clinic, "y": np.where(sure, "Measles", "Mumps")})
    frame.to_csv("rows.csv", index=False)
    keys = ["data=table", "data.path=rows.csv", "data.target=y", "data.test=0.3"]
    keys += ["model.diffusion.epochs=1"]
    call("train", *keys, *SHORT, "method.by=clinic", "run=run", "logger=wandb").ok()
    call("evaluate", "run=run", "logger=wandb").ok()

    def sent():
        files = [path for path in tmp_path.glob("run/wandb/offline-*/**/*") if path.is_file()]
        everything = b"".join(path.read_bytes() for path in files)
        names = {name for name in [*frame.clinic, *frame.y] if name.encode() in everything}
        return names, {path.suffix for path in files} & {".png", ".html"}

    assert sent() == (set(), set())
    trained, evaluated = logged(tmp_path)
    assert trained.summary["method"] == "cp" and "worst_class_coverage" in trained.summary
    assert any(key.endswith("/coverage") for key in evaluated.summary)
    call("evaluate", "run=run", "logger=wandb", "logger.details=true").ok()
    assert sent() == ({"Rosewood", "Elmhurst", "Measles", "Mumps"}, {".png"})


@pytest.fixture
def fail_with(monkeypatch):
    """Makes a job raise an error where it would log its first loss."""

    def arm(error):
        def fail(*_, **__):
            monkeypatch.setattr(WandbLogger, "log_metrics", log_metrics)
            raise error

        log_metrics = WandbLogger.log_metrics
        monkeypatch.setattr(WandbLogger, "log_metrics", fail)

    return arm


def test_failed_jobs_are_marked_without_quoting_a_cell_and_the_next_is_not(
    call, fail_with, tmp_path
):
    fail_with(CardcpError("Row 3 holds Rosewood."))
    ran = call("train", "-m", *PRIOR, "model.prior.lr=0.01,1e12,0.02", "logger.group=mine")
    runs = logged(tmp_path)
    ends = [(run.summary["status"], run.code, run.info.run_group) for run in runs]
    assert ends == [("failed", 1, "mine"), ("failed", 1, "mine"), ("done", 0, "mine")]
    assert ran.code == 1 and "Rosewood" in ran.err and runs[0].summary["reason"] == "CardcpError"
    assert "diverged" in runs[1].summary["reason"] and "rmse" not in runs[1].summary


def test_a_resumed_job_keeps_its_name_and_group_and_no_offline_id_repeats(
    call, fail_with, tmp_path
):
    fail_with(Stopped(143))
    assert call("train", *PRIOR).code == 143
    call("train", *PRIOR).ok()
    stopped, resumed = logged(tmp_path)
    assert (stopped.summary["status"], resumed.summary["status"]) == ("stopped", "done")
    assert stopped.info.display_name == resumed.info.display_name
    assert stopped.info.run_group == resumed.info.run_group
    call("train", *PRIOR, "overwrite=true", "logger.project=other").ok()
    call("train", *PRIOR).ok()  # its last wandb run is of a model that is gone
    assert len({run.info.run_id for run in logged(tmp_path)}) == 4


@pytest.fixture
def pretend_online(monkeypatch):
    """Tells cardcp that the mode is online, and has `login` answer. wandb itself stays offline."""

    def pretend(login):
        def answer(**keys):
            asked.append(keys)
            if isinstance(login, Exception):
                raise login
            return login

        asked, init = [], wandb.init
        monkeypatch.setattr(wandb_runs, "configured_mode", lambda: "online")
        monkeypatch.setattr(wandb_runs, "_unreachable", [])
        monkeypatch.setattr(wandb, "login", answer)
        monkeypatch.setattr(wandb, "init", lambda **k: init(**k | {"mode": "offline"}))
        return asked

    return pretend


def test_with_no_login_it_logs_offline_and_never_prompts(call, pretend_online, tmp_path):
    asked = pretend_online(False)
    ran = call("train", *PRIOR).ok()
    assert "no wandb login" in ran.err and "wandb sync" in ran.err
    assert [keys["prompt"] for keys in asked] == [False] and "rmse" in logged(tmp_path)[0].summary


def test_a_server_that_cannot_be_reached_is_tried_once(call, pretend_online, tmp_path):
    asked = pretend_online(wandb.errors.CommError("no route"))
    ran = call("train", "-m", *PRIOR[:-1], "logger=[csv,wandb]", "seed=0,1").ok()
    assert "no route" in ran.err and len(asked) == 1 and len(logged(tmp_path)) == 2


def test_online_a_resumed_job_continues_its_run(
    call, pretend_online, fail_with, tmp_path, monkeypatch
):
    pretend_online(True)
    monkeypatch.setattr(wandb.Run, "offline", False)
    fail_with(Stopped(143))
    assert call("train", *PRIOR).code == 143
    call("train", *PRIOR).ok()
    assert len({each.info.run_id for each in logged(tmp_path)}) == 1
    assert logged(tmp_path)[-1].summary["status"] == "done"


def test_lightnings_logger_by_its_target_keeps_its_own_arguments(call, pretend_online, tmp_path):
    asked, target = pretend_online(True), "logger._target_=lightning.pytorch.loggers.WandbLogger"
    own = "+logger.name=mine", "+logger.offline=true", "+logger.save_dir=elsewhere"
    call("train", *PRIOR[:-1], target, *own).ok()
    (run,) = logged(tmp_path / "elsewhere")
    assert (run.info.display_name, run.summary["status"], asked) == ("mine", "done", [])


@pytest.mark.parametrize(
    ("key", "phrase"), [("project=a/b", "under logger"), ("group=[a]", "one name")]
)
def test_bad_names_are_refused(call, key, phrase):
    call("train", *PRIOR, f"logger.{key}").refused(phrase)


def test_a_forecast_sends_its_curves_and_each_bands_coverage(call, tmp_path):
    values = np.random.default_rng(0).normal(size=120).cumsum()
    pd.DataFrame({"ds": range(120), "y": values}).to_csv("walk.csv", index=False)
    asked = ["data=series", "data.path=walk.csv", "data.horizon=3", "model.prior.epochs=1"]
    call("train", *asked, "model.diffusion.epochs=1", "n_samples=20", "logger=wandb").ok()
    (run,) = logged(tmp_path)
    assert {"wql", "naive_wql", "path_coverage", "total_coverage"} <= run.summary.keys()
    assert any("diffusion/validation_crps" in row for row in run.history)
