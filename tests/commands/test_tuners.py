"""Hydra's Optuna sweeper, and the command line and environment of a wandb sweep's agent."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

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
