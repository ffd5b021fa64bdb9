"""Hydra and Lightning as their users know them: Trainer arguments, callbacks, loggers, _target_."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cardcp

OWN = Path(__file__).resolve().parents[2] / "examples/own"
# Most of these tests look at the wiring, and not at the fit.
TINY = ["data=diabetes", "model.prior.epochs=4", "model.diffusion.epochs=2", "n_samples=10"]
TINY += ["model.prior.tiles=false", "model.prior.trees=false", "sampler.steps=2"]
MINE = """
import lightning.pytorch as pl, torch, cardcp
from torch.utils.data import DataLoader, Subset, TensorDataset

class Count(pl.Callback):
    def __init__(self, file): self.file = file
    def on_train_end(self, trainer, module):
        print(type(trainer).__name__, module.stage, trainer.global_step, file=open(self.file, "a"))

class Mine(pl.Trainer): pass

class Shifted(cardcp.Card):
    def predict(self, x, sampling):
        return self.from_gaussians(x, sampling, torch.full((len(x), 1), 9.0), torch.ones(1))

class Net(torch.nn.Sequential):
    def __init__(self, inputs, outputs, width=8):
        super().__init__(torch.nn.Linear(inputs, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs))

class Parts(pl.LightningDataModule):
    def __init__(self, side=0):
        super().__init__()
        self.side = side
    def setup(self, stage):
        y = torch.arange(300) % 2
        shape = (1, self.side, self.side) if self.side else (3,)
        x = torch.rand(300, *shape, generator=torch.Generator().manual_seed(0)) / 2
        self.all = TensorDataset(x + y.view(-1, *[1] * len(shape)) / 2, y)
    def train_dataloader(self): return DataLoader(Subset(self.all, range(200)), 32, shuffle=True)
    def val_dataloader(self): return DataLoader(Subset(self.all, range(200, 260)), 32)
    def test_dataloader(self): return DataLoader(Subset(self.all, range(260, 300)), 32)
"""  # noqa: E501


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (tmp_path / "mine.py").write_text(MINE)
    shutil.copytree(OWN, tmp_path / "own", ignore=shutil.ignore_patterns("__pycache__"))


def read(path):
    return json.loads(Path(path).read_text())


def test_trainer_arguments_and_callbacks_reach_both_stages(call):
    count = "+callbacks.count._target_=mine.Count", "+callbacks.count.file=steps.txt"
    call("train", *TINY, *count, "+trainer.max_steps=4", "trainer._target_=mine.Mine", "run=a").ok()
    assert Path("steps.txt").read_text().splitlines() == ["Mine prior 4", "Mine diffusion 4"]
    call("calibrate", "run=a", "alpha=0.2").ok()
    call("train", "run=a", "overwrite=true").refused("mine.", "no name in a file is imported")
    call("train", "run=a", "+trainer.max_steps=5").refused("max_steps is 4 there and 5 here")
    call("train", *TINY, "+trainer.max_stepz=4").refused("Did you mean max_steps")
    call("train", *TINY, "trainer.max_steps=4").refused("+trainer.max_steps")


def test_only_what_changes_training_makes_another_run(call):
    asked = *TINY[:2], "model=prior", "model.prior.tiles=false", "data.calibration=0"
    call("train", "-m", *asked, "+trainer.accumulate_grad_batches=1,2").ok()
    watching = "callbacks=lr_monitor", "+trainer.log_every_n_steps=1"
    again = call("train", *asked, "+trainer.accumulate_grad_batches=2", *watching).ok()
    assert "already trained" in again.out and len(list(Path("runs/diabetes").iterdir())) == 2
    assert "accumulate_grad_batches=2" in call("report").ok().out


def test_early_stopping_and_checkpoints_follow_the_stage_that_they_monitor(call):
    stop = "callbacks.early_stopping"
    asked = "callbacks=[early_stopping,lr_monitor]", f"{stop}.patience=2", f"+{stop}.min_delta=9"
    best = "+callbacks.best={_target_:lightning.pytorch.callbacks.ModelCheckpoint,"
    best += "monitor:diffusion/validation_loss,dirpath:best}"
    call("train", *TINY, "model.diffusion.epochs=9", *asked, best, "run=a").ok()
    for stage in ("prior", "diffusion"):
        curves = pd.read_csv(f"a/logs/{stage}.csv")
        assert curves.epoch.tolist() == [1, 2, 3] and curves.validation_loss.notna().all()
        assert any(name.startswith("lr-") for name in curves)
    (saved,) = Path("best").iterdir()
    assert "network.atom" in torch.load(saved, weights_only=True)["state_dict"]


def test_several_loggers_at_once(call):
    theirs = "+logger.theirs._target_=lightning.pytorch.loggers.CSVLogger"
    call("train", *TINY, "logger=[csv,tensorboard]", theirs, "run=a").ok()
    events = EventAccumulator("a/logs/tensorboard").Reload()
    wanted = {"prior/loss", "diffusion/validation_loss", "rmse", "coverage"}
    assert wanted < set(events.Tags()["scalars"])
    assert events.Scalars("rmse")[0].value == pytest.approx(read("a/metrics.json")["rmse"])
    assert wanted < set(pd.read_csv("a/logs/lightning_logs/version_0/metrics.csv"))
    assert len(pd.read_csv("a/logs/prior.csv")) == 4
    flat = "logger._target_=lightning.pytorch.loggers.CSVLogger", "+logger.save_dir=elsewhere"
    call("evaluate", "run=a", *flat).ok()
    assert "rmse" in pd.read_csv("elsewhere/lightning_logs/version_0/metrics.csv")


def test_a_models_target_is_honoured_and_never_imported_from_its_run(call):
    call("train", *TINY, "model._target_=mine.Shifted", "run=a").ok()
    assert read("a/metrics.json")["rmse"] > 5 * read("a/metrics.json")["constant_rmse"]
    call("evaluate", "run=a").refused("model._target_=mine.Shifted")
    call("evaluate", "run=a", "model._target_=mine.Shifted").ok()
    with pytest.raises(cardcp.CardcpError, match="model_class="):
        cardcp.load("a")
    call("train", *TINY, "model._target_=mine.Absent").refused("cannot be imported")
    call("train", *TINY, "model._target_=mine.Net").refused("subclass of cardcp.Model")


def test_targets_in_the_other_groups(call):
    targets = ["backbone._target_=mine.Net", "denoiser._target_=gated.Gated"]
    targets += ["score._target_=scaled.Scaled"]
    keys = "+backbone.width=5", "+score.tail=0.2", "schedule._target_=sigmoid.Sigmoid"
    data = "data._target_=waves.Waves", "+data.rows=300"
    call("train", "-cd", "own", *TINY[1:], *data, *targets, *keys, "run=a").ok()
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert config["backbone"] == {"kind": "mine.Net", "width": 5}
    assert config["data"]["task"] == "regression" and config["score"]["tail"] == 0.2
    pd.DataFrame({"x0": [0.1], "x1": [0.2]}).to_csv("new.csv", index=False)
    call("predict", "-cd", "own", "run=a", "input=new.csv", *targets).ok()


def test_a_denoiser_a_schedule_and_a_dataset_of_ones_own(call):
    own = "-cd", "own", "data=waves", "denoiser=gated", "schedule=sigmoid"
    short = "model.prior.epochs=20", "model.diffusion.epochs=60", "model.diffusion.lr=0.02"
    assert "denoiser was kept" in call("train", *own, *short, "run=a").ok().out
    metrics = read("a/metrics.json")
    assert metrics["crps"] < metrics["prior_crps"] and metrics["denoiser_gain"] > 0.03
    rows = pd.DataFrame({"x0": [0.3, 0.3], "x1": [0.1, 0.9]})
    rows.to_csv("new.csv", index=False)
    call("predict", "run=a", "input=new.csv").refused("-cd")
    call("predict", "-cd", "own", "run=a", "input=new.csv").ok()
    loaded = cardcp.load("a", denoiser_class=sys.modules["gated"].Gated)
    lower, upper = loaded.predict_interval(rows).T
    assert lower == pytest.approx(pd.read_csv("predictions.csv").lower)
    assert (upper - lower)[1] > 2 * (upper - lower)[0]


@pytest.mark.parametrize("data", ["diabetes", "digits"])
def test_denoisers_and_schedules_are_swept(call, data):
    asked = f"data={data}", *TINY[1:], "model.prior.epochs=1", "model.diffusion.width=8"
    call("train", "-m", *asked, "denoiser=mlp,paper", "schedule=linear", "denoiser.depth=2").ok()
    runs = [read(path) for path in Path("runs").glob("*/*/model/model.json")]
    assert sorted(run["denoiser"]["kind"] for run in runs) == ["mlp", "paper"]
    assert all(run["metrics"]["validation_nll"] > 0 for run in runs)


@pytest.mark.parametrize("side", [0, 8], ids=["table", "images"])
def test_a_lightning_datamodule_keeps_its_own_parts(call, side):
    data = "data._target_=mine.Parts", f"+data.side={side}"
    call("train", *TINY[1:], "model.prior.epochs=10", *data, "run=a").ok()
    (metrics,) = map(read, Path("a").glob("calibration/*/metrics.json"))
    assert (metrics["n_calibration"], metrics["n_test"]) == (60, 40)
    assert read("a/metrics.json")["accuracy"] > 0.9
    assert bool(read("a/model/model.json")["preprocessing"]["image"]) == bool(side)
    assert "already trained" in call("train", "run=a", "data._target_=mine.Parts").ok().out


def test_validation_metrics_touch_no_test_or_calibration_row(call, houses):
    def validation(name, model):
        asked = "data=table", f"data.path={name}.csv", "data.target=price", "data.time=sold"
        call("train", *asked, *model, f"run={name}", "overwrite=true").ok()
        return {k: v for k, v in read(f"{name}/metrics.json").items() if "validation_" in k}

    table = houses().sort_values("sold", kind="stable").drop(columns="id")
    table.to_csv("a.csv", index=False)
    table.assign(price=[*table.price[:216], *table.price[216:] * 1.5]).to_csv("b.csv", index=False)
    for model in (
        [*TINY[1:], "model.prior.tiles=true"],
        ["model=pbp", TINY[1], "data.validation=0.2"],
    ):
        found = validation("a", model)
        assert found == validation("b", model) and found["validation_crps"] > 0


def test_a_folder_that_holds_other_data_says_so(call, run):
    call("train", "data=digits", "run=run").refused("data is diabetes there and digits here")


@pytest.mark.parametrize(
    "prior",
    [
        ["prior=lightgbm", "prior.n_estimators=60", "+prior.max_depth=3"],
        ["prior._target_=sklearn.linear_model.Ridge", "+prior.alpha=2.0"],
    ],
)
def test_an_estimator_as_the_prior(call, prior):
    call("train", *TINY[:3], *prior, "run=a").ok()
    assert read("a/metrics.json")["rmse"] < 0.95 * read("a/metrics.json")["constant_rmse"]
    assert not Path("a/checkpoints/prior").exists()
    call("calibrate", "run=a", "alpha=0.2").ok()  # with no _target_ given again


def test_lightgbms_leaves_follow_the_rows_unless_they_are_given(call):
    quick = "data=toy_linear", "model=prior", "prior=lightgbm", "prior.n_estimators=2"
    for given, expected in (([], 27), (["prior.num_leaves=4"], 4)):  # of 6,553 training rows
        call("train", *quick, *given, f"run=a{expected}").ok()
        stored = Path(f"a{expected}/model/weights.safetensors").read_bytes()
        assert f"[num_leaves: {expected}]".encode() in stored


@pytest.mark.parametrize(
    ("toy", "scaling", "timesteps"), [("8gaussians", "none", 1000), ("loglog_cubic", "plain", 50)]
)
def test_card_paper_follows_the_authors_on_the_toys(call, toy, scaling, timesteps):
    short = "data.rows=100", "model.prior.epochs=1", "model.diffusion.epochs=1", "n_samples=2"
    call("train", f"data=toy_{toy}", "model=card_paper", *short, "sampler.steps=2", "run=a").ok()
    config, model = (
        yaml.safe_load(Path("a/config.yaml").read_text()),
        cardcp.load("a").predictor_.model,
    )
    assert (config["data"]["scaling"], config["backbone"]["dropout"]) == (scaling, 0)
    assert (model.recipe.batch_size, model.recipe.amsgrad) == (256, False)
    assert (model.preprocessing.targets[0].scale == 1) == (scaling == "none")
    alpha_bar = model.denoiser.schedule.alpha_bar
    assert len(alpha_bar) == timesteps + 1 and alpha_bar[-1] < 1e-4
