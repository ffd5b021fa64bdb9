"""Hydra's Optuna sweeper, and the command line and environment of a wandb sweep's agent."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from cardcp.cli import local, terminal
from cardcp.errors import DivergenceError, UnsuitableError
from cardcp.runs import commands

ROOT = Path(__file__).resolve().parents[2]
needs_optuna = pytest.mark.skipif(not find_spec("optuna"), reason="needs the extra optuna")


@pytest.fixture
def by_seed(monkeypatch):
    """Jobs that train nothing. Seed 0 diverges, 1 is skipped, 2 gives NaN, and 4 is the best."""
    asked = []

    def execute(command, request, hardware):
        asked.append(request.settings)
        seed = request.settings["seed"]
        if seed < 2:
            raise [DivergenceError("It diverged."), UnsuitableError("It is no use.")][seed]
        return SimpleNamespace(objective=[float("nan"), 7.0, 1.5][seed - 2])

    monkeypatch.setattr(commands, "execute", execute)
    monkeypatch.setattr(terminal, "show", lambda outcome: None)
    monkeypatch.setattr(local.LocalLauncher, "run", lambda _, tasks: [t.run() for t in tasks])
    return asked


@needs_optuna
@pytest.mark.parametrize("launcher", ["basic", "local"])
def test_optuna_outlives_failed_trials_and_names_the_best(call, by_seed, launcher):
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=10"
    ran = call("train", *sweeper, f"hydra/launcher={launcher}", "seed=0,1,2,3,4").ok()
    seeds = [job["seed"] for job in by_seed]
    assert len(seeds) == 10 and set(seeds) == {0, 1, 2, 3, 4}
    assert ran.out.splitlines()[-1] == f"Best trial ({seeds.index(4)}), with objective 1.5: seed=4"
    assert "It diverged" in ran.err
    assert f"{seeds.count(1)} skipped, {seeds.count(0)} failed" in ran.err


@needs_optuna
def test_optuna_with_no_trial_that_finishes(call, by_seed):
    ran = call("train", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "seed=choice(0)")
    assert ran.code == 1 and "Failed: It diverged" in ran.err and "No trials are" in ran.err


def test_optuna_when_it_is_not_installed(call, monkeypatch):
    monkeypatch.setattr("cardcp.cli.tuning.find_spec", lambda _: None)
    call("train", "hydra/sweeper=optuna_card").refused("cardcp[optuna]")


def test_hydras_basic_sweeper_with_our_launcher(call, by_seed):
    ran = call("train", "hydra/sweeper=basic", "hydra/launcher=local", "seed=0,4")
    assert ran.code == 1 and "1 done, 1 failed" in ran.err


def test_options_with_two_dashes(call, by_seed):
    call("train", "--seed=3", "--n_samples=None", "--backbone.widths=[8, 8]", "--run=a b").ok()
    (job,) = by_seed
    assert (job["n_samples"], job["backbone"]["widths"], job["run"]) == (None, [8, 8], "a b")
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
