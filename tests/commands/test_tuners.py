"""Hydra's Optuna sweeper, and the command line and environment of a wandb sweep's agent."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from cardcp.cli import local

ROOT = Path(__file__).resolve().parents[2]
needs_optuna = pytest.mark.skipif(not find_spec("optuna"), reason="needs the extra optuna")


QUICK = [
    "data=diabetes",
    "model.prior.epochs=3",
    "model.diffusion.epochs=1",
    "model.prior.tiles=false",
]


@pytest.fixture(autouse=True)
def workers_in_this_process(monkeypatch):
    monkeypatch.setattr(local.LocalLauncher, "run", lambda _, tasks: [t.run() for t in tasks])


@needs_optuna
@pytest.mark.parametrize("launcher", ["basic", "local"])
def test_optuna_outlives_failed_trials_and_names_the_best(call, launcher):
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=3"
    choices = "score=choice(residual,aps)", "alpha=choice(0.1,2)"
    ran = call("train", *QUICK, *sweeper, f"hydra/launcher={launcher}", *choices).ok()
    (metrics,) = Path("runs").glob("diabetes/*/metrics.json")
    best = (
        f"Best trial (2), with objective {json.loads(metrics.read_text())['validation_crps']:.5g}"
    )
    assert ran.out.splitlines()[-1] == f"{best}: score=residual alpha=0.1"
    assert "Failed: alpha is 2" in ran.err and "Skipped: score=aps" in ran.err


@needs_optuna
def test_optuna_with_no_trial_that_finishes(call):
    ran = call("train", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "alpha=choice(2)")
    assert ran.code == 1 and "Failed: alpha is 2" in ran.err and "No trials are" in ran.err


def test_optuna_when_it_is_not_installed(call, monkeypatch):
    monkeypatch.setattr("cardcp.cli.tuning.find_spec", lambda _: None)
    call("train", "hydra/sweeper=optuna_card").refused("cardcp[optuna]")


def test_hydras_basic_sweeper_with_our_launcher(call):
    ran = call("train", *QUICK, "hydra/sweeper=basic", "hydra/launcher=local", "alpha=2,0.1")
    assert ran.code == 1 and "1 done, 1 failed" in ran.err


def test_options_with_two_dashes(call):
    call(
        "train", *QUICK, "--seed=3", "--n_samples=None", "--backbone.widths=[8, 8]", "--run=a b"
    ).ok()
    config = yaml.safe_load(Path("a b/config.yaml").read_text())
    assert (config["seed"], config["backbone"]["widths"]) == (3, [8, 8])
    assert "seed: 5" in call("train", "--seed=5", "--cfg=job").ok().out
    call("train", "--sed=5").refused("There is no key sed")


@needs_optuna
def test_the_shipped_search_space_on_real_trials(call, tiny, tmp_path):
    manual = (ROOT / "docs/clusters.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^\$ cardcp-train (.*optuna.*)", manual, re.MULTILINE)
    ran = call("train", *line.split(), *tiny, "hydra.sweeper.n_trials=2").ok()
    runs = [json.loads(path.read_text()) for path in tmp_path.glob("runs/diabetes/*/metrics.json")]
    best, _, arguments = ran.out.splitlines()[-1].partition(": ")
    assert len(runs) == 2 and best.endswith(f"{min(r['validation_crps'] for r in runs):.5g}")
    assert "already trained" in call("train", *tiny, *arguments.split()).ok().out


def test_the_shipped_wandb_sweep_as_its_agent_runs_it(call, tiny, tmp_path, monkeypatch):
    sweep = yaml.safe_load((ROOT / "examples/wandb_sweep.yaml").read_text())
    chosen = {key: {"value": space["min"]} for key, space in sweep["parameters"].items()}
    (tmp_path / "chosen.yaml").write_text(yaml.safe_dump({"wandb_version": 1, **chosen}))
    variables = {"SWEEP_ID": "sweep1", "SWEEP_PARAM_PATH": "chosen.yaml", "PROJECT": "tuning"}
    variables |= {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
    variables |= {f"{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    logged, log = [], wandb.Run.log

    def watched(run, data, *more, **keys):
        if (name := sweep["metric"]["name"]) in data:
            logged.append((run.id, run.sweep_id, data[name]))
        log(run, data, *more, **keys)

    monkeypatch.setattr(wandb.Run, "log", watched)
    line = [*sweep["command"][1:-1], *tiny, *create_sweep_command_args({"args": chosen})["args"]]
    for trial in ("first", "reused"):
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        wandb.teardown()  # it has read the variables once
        try:
            call("train", *line).ok()
        finally:
            wandb.teardown()
    (path,) = tmp_path.glob("runs/diabetes/*/metrics.json")
    crps = json.loads(path.read_text())["validation_crps"]
    assert set(logged) == {("first", "sweep1", crps), ("reused", "sweep1", crps)}
