"""Train, calibrate and evaluate, as their users run them."""

import json
import re
import shlex
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from calling import SMALLEST
from sklearn.datasets import load_diabetes

CONF = Path(__file__).resolve().parents[2] / "conf"
SMALL = ["data=diabetes", *SMALLEST]


def read(path):
    return json.loads(path.read_text())


def test_train_shows_bars_a_table_a_sentence_and_a_path_that_pastes(
    process, call, tiny, trained, contents, tmp_path
):
    ran = process("train", *tiny).ok()
    bars = [line.split()[0] for line in ran.err.splitlines()]
    assert bars == ["Prior", "Diffusion", "Calibration", "Evaluation"]
    assert re.search(r"f_φ +CARD", ran.out)
    assert re.search(
        r"90% intervals .* covered \d+\.\d% of 44 test rows, with mean length", ran.out
    )
    folder = re.search(r"Report: (runs/diabetes/card-split0-seed0-\w{8})/report.html", ran.out)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert contents(tmp_path / folder / "model") == contents(trained / "model")  # in any process

    assert (
        "cp-residual-0.2"
        in call("calibrate", f"run={folder}", "score=residual", "alpha=0.2").ok().out
    )
    evaluated = call("evaluate", f"run={folder}", "sampler=ancestral", "sampler.steps=20").ok()
    assert "CARD, ancestral-steps20-n1000" in evaluated.out
    page = (tmp_path / folder / "report.html").read_text()
    assert all(name in page for name in ("cp-quantile-0.1", "cp-residual-0.2", "ancestral-steps20"))


def test_a_run_holds_the_documented_files(run, contents):
    calibration = "calibration/cp-quantile-0.1"
    assert set(contents(run)) == {
        "config.yaml",
        *(f"checkpoints/{stage}/last.ckpt" for stage in ("prior", "diffusion")),
        *(f"logs/{stage}.csv" for stage in ("prior", "diffusion")),
        "trained_on.safetensors",
        "model/model.json",
        "model/weights.safetensors",
        *(
            f"{place}{name}"
            for place in ("", f"{calibration}/")
            for name in ("metrics.json", "rows.safetensors")
        ),
        f"{calibration}/calibrator.json",
        f"{calibration}/calibrator.safetensors",
        "report.html",
    }
    assert torch.load(run / "checkpoints/prior/last.ckpt", weights_only=True)["finished"]
    assert read(run / "model/model.json")["format_version"] == 3
    sampler = read(run / calibration / "calibrator.json")["sampler"]
    assert sampler == {"kind": "closed_form", "steps": 16}
    metrics = read(run / "metrics.json")
    assert all(metrics[key] > 0 for key in ["crps", "nll", "nll_card", "qice", "picp", "n_test"])
    assert 40 < metrics["rmse"] < metrics["constant_rmse"]
    assert metrics["rmse"] == pytest.approx(metrics["prior_rmse"], rel=0.05)
    metrics = read(run / calibration / "metrics.json")
    assert (metrics["method"], metrics["score"], metrics["alpha"]) == ("cp", "quantile", 0.1)
    assert (metrics["n_calibration"], metrics["n_test"]) == (80, 44)


def test_the_report_needs_nothing_else(run):
    page = (run / "report.html").read_text()
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == 7 and all(link.startswith("data:") for link in links)
    assert "<script" not in page


def test_the_same_command_gives_the_same_run_and_then_reuses_it(
    call, tiny, run, tmp_path, contents
):
    call("train", *tiny, "run=again").ok()
    before = contents(tmp_path / "again")
    assert before["model/weights.safetensors"] == contents(run)["model/weights.safetensors"]
    ran = call("train", *tiny, "run=again").ok()
    assert "already trained" in ran.out and not ran.err
    assert contents(tmp_path / "again") == before


def test_a_sweep_trains_once_and_the_other_commands_find_its_run(call, tmp_path):
    ran = call("train", "-m", *SMALL, "score=residual,quantile", "trainer=auto,cpu").ok()
    assert ran.err.count("Prior") == 1
    call("calibrate", "-m", *SMALL, "alpha=0.2,0.3").ok()
    call("evaluate", *SMALL[:-1], "n_samples=50").ok()
    (folder,) = (tmp_path / "runs/diabetes").iterdir()
    assert sorted(path.name for path in (folder / "calibration").iterdir()) == [
        *(f"cp-quantile-{alpha}" for alpha in (0.1, 0.2, 0.3)),
        "cp-residual-0.1",
    ]
    assert (folder / "evaluation/closed_form-steps16-n50/metrics.json").exists()


def test_other_settings_never_replace_a_runs_results(call, run, contents):
    before = contents(run)
    call("calibrate", "run=run", "sampler.steps=4").ok()
    call("evaluate", "run=run").ok()
    after = contents(run)
    assert {name for name in before if before[name] != after[name]} == {"report.html"}
    assert len(list(run.glob("calibration/cp-quantile-0.1-??????"))) == 1


def test_overwrite_keeps_unnamed_settings_and_the_users_files(call, run):
    (run / "notes.txt").write_text("mine")
    call("train", "run=run", "data=digits", "overwrite=true").ok()
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["model"]["prior"]["epochs"], config["score"]["kind"]) == (10, "raps")
    assert [path.name for path in (run / "calibration").iterdir()] == ["cp-raps-0.1"]
    assert (run / "notes.txt").read_text() == "mine"
    metrics = read(run / "metrics.json")
    assert min(metrics["accuracy"], metrics["prior_accuracy"]) > 0.9
    assert {"nll", "ece", "piw_correct", "accuracy_by_piw", "n_not_rejected", "pavpu"} < set(
        metrics
    )


@pytest.mark.plots
@pytest.mark.parametrize("data", ["digits", "toy_full_circle"])
@pytest.mark.parametrize("model", ["prior", "card_paper"])
def test_the_other_models_run(call, tmp_path, data, model):
    diffusion = ["model.diffusion.epochs=1", "model.diffusion.timesteps=5"] * (model != "prior")
    short = ["model.prior.epochs=1", "model.prior.batch_size=512", "n_samples=20", *diffusion]
    short += ["data.rows=3000"] * (data != "digits")
    ran = call("train", f"data={data}", f"model={model}", "run=run", *short).ok()
    assert ("CARD" in ran.out) == (model != "prior")
    assert ("no better than a constant" in ran.out) == (data != "digits")
    warned = "no better than a constant" in (tmp_path / "run/report.html").read_text()
    assert warned == (data != "digits")
    (calibration,) = tmp_path.glob("run/calibration/*/metrics.json")
    assert read(calibration)["coverage"] > 0.82


def test_several_targets_and_data_that_moves(call, tmp_path):
    np.savetxt(tmp_path / "données.txt", np.random.default_rng(0).normal(size=(308, 7)))
    targets = "data.target=[resistance,froude_number]"
    ran = call("train", "data=yacht", *SMALLEST, targets, "data.path=données.txt", "run=a").ok()
    assert "boxes" in ran.out
    moved = (tmp_path / "données.txt").rename(tmp_path / "moved (1).txt")
    call("evaluate", "run=a").refused("données.txt", "does not exist")
    call("evaluate", "run=a", f"data.path={moved}", "data.rows=308").ok()
    np.savetxt(moved, np.loadtxt(moved) + 1)
    call("evaluate", "run=a", f"data.path={moved}").refused("rows have changed")


@pytest.mark.parametrize("name", ["2024_01", "Größe (EUR)", "a,b", "it's ${oc.env:HOME}", "[x]=1"])
def test_paths_are_taken_as_typed(call, run, name):
    run.rename(run.with_name(name))
    assert f"Report: {name}/report.html" in call("train", f"run={name}").ok().out


def test_a_tilde_is_the_home_folder(call, run, monkeypatch):
    monkeypatch.setenv("HOME", str(run.parent))
    assert f"Report: {run}/report.html" in call("train", "run=~/run").ok().out


def test_without_test_or_calibration_rows(call, tmp_path):
    assert "not tested" in call("train", *SMALL, "data.test=0", "run=a").ok().out
    assert read(tmp_path / "a/metrics.json")["rmse"] is None
    assert (
        "no coverage is guaranteed" in call("train", *SMALL, "data.calibration=0", "run=b").ok().out
    )
    call("calibrate", "run=b").refused("no rows for calibration", "data.calibration=0.2")


def test_too_few_rows_for_alpha_warn_and_give_a_null_size(call, run):
    assert "at least 999 calibration rows" in call("calibrate", "run=run", "alpha=0.001").ok().err
    metrics = read(run / "calibration/cp-quantile-0.001/metrics.json")
    assert (metrics["coverage"], metrics["size"]) == (1, None)


def test_two_sweeps_at_once_train_once_and_keep_their_own_records(fork, tmp_path):
    children = [fork("train", "-m", *SMALL, f"alpha={a}") for a in (0.1, 0.2)]
    for child in children:
        child.join(300)
        assert child.exitcode == 0
    assert len(re.findall("^Prior", "".join(c.log.read_text() for c in children), re.M)) == 1
    records = [read(path) for path in tmp_path.glob("runs/.sweeps/*/jobs/*.json")]
    assert [record["state"] for record in records] == ["done", "done"]
    assert len(list(tmp_path.glob("runs/diabetes/*/calibration/*"))) == 2


def test_a_stopped_command_says_so_and_can_be_run_again(fork, call, tmp_path):
    arguments = [*SMALL, "model.diffusion.epochs=40", "run=run"]
    child = fork("train", *arguments)
    while child.is_alive() and not (tmp_path / "run/checkpoints/prior/last.ckpt").exists():
        time.sleep(0.01)
    child.terminate(), child.join(300)  # test_sweeps.py sends SIGINT
    said = child.log.read_text()
    assert child.exitcode == 143 and "Stopped" in said and "Traceback" not in said
    assert "Prior" not in call("train", *arguments).ok().err


def test_help_lists_every_data_set(call):
    words = call("train", "--help").ok().out.split()
    assert {path.stem for path in (CONF / "data").iterdir()} < set(words)


def test_a_sweep_overwrites_a_run_once(call, run):
    ran = call("train", "-m", "run=run", "alpha=0.2,0.3", "overwrite=true", *SMALLEST).ok()
    assert ran.err.count("Prior") == 1
    names = sorted(path.name for path in (run / "calibration").iterdir())
    assert names == ["cp-quantile-0.2", "cp-quantile-0.3"]


def test_an_overwrite_that_was_stopped_keeps_every_job_when_rerun(call, run, monkeypatch):
    sweep = "-m", "run=run", "alpha=0.2,0.3", "overwrite=true", *SMALLEST[1:]
    sweep += ("model.prior.epochs=4",)
    with monkeypatch.context() as patch:
        patch.setattr("cardcp.runs.sharing.record_rows", lambda *_: 1 / 0)  # just before the end
        assert call("train", *sweep[:2], *sweep[3:]).code == 1
    call("train", *sweep).ok()
    names = sorted(path.name for path in (run / "calibration").iterdir())
    assert names == ["cp-quantile-0.2", "cp-quantile-0.3"]
    epochs = pd.read_csv(run / "logs/prior.csv").epoch
    assert epochs.tolist() == [1, 2, 3, 4]  # none of the old run's ten


def test_the_printed_command_predicts(call, run, tmp_path):
    moved = run.rename(tmp_path / "mon modèle (2)")
    said = call("calibrate", f"run={moved}", "alpha=0.2").ok().out.partition("Predict with: ")[2]
    load_diabetes(as_frame=True, scaled=False).data[:3].to_csv("FILE")
    assert "3 rows" in call("predict", *shlex.split(said)[1:]).ok().out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("train --help", "card_uci"),
        ("train model=ensembel", "Did you mean ensemble?"),
        ("train -m data=yacht,enrgy", "Did you mean energy?"),
        ("train data.splt=1", "Did you mean data.split?"),
        ("train empty=nevr", "Did you mean never?"),
        ("predict run=a input=absent.csv", "does not exist"),
        ("evaluate run=absent", "no run in absent"),
        ("calibrate run=a alpha=2", "alpha is 2"),
    ],
)
def test_help_and_slips_do_not_wait_for_torch(process, tmp_path, monkeypatch, line, said):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ran = process(*line.split())
    assert said in ran.out + ran.err and len(ran.out.splitlines()) <= 36


def test_a_key_that_only_some_jobs_use_is_fine_in_a_sweep_and_warned_of_alone(call):
    keys = *SMALL[:4], "model.diffusion.epochs=1", "n_samples=20"
    assert "Warning" not in call("train", "-m", *keys, "model=card,prior").ok().err
    ran = call("train", *keys, "model=prior", "method.k=30").ok()
    assert "already trained" in ran.out and "not use model.diffusion.epochs, method.k" in ran.err
