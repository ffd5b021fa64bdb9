"""A user's datasets, metrics and loss by config, in one process and on two ranks."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import cardcp
from cardcp.runs import assessment

OWN = """
import json, os, pathlib, random
import cardcp, lightning.pytorch as pl, torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

def rows(n, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 3, 2, generator=generator)
    return TensorDataset(x, x[..., 0].sum(1) + 0.1 * torch.randn(n, generator=generator))

class Net(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.head, self.unused = torch.nn.Linear(inputs, outputs), torch.nn.Linear(1, 1)

    def forward(self, x):
        return self.head(x.sum(1))

class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from rows(1000, random.randrange(10**9))  # torch.randint differs by release

class Strided(IterableDataset):
    def __init__(self, items, rank, size):
        self.items, self.places = items, range(rank, len(items), size)

    def __iter__(self):
        return (self.items[place] for place in self.places)

class Random(IterableDataset):
    def __iter__(self):
        return iter(rows(200, int(torch.randint(10**9, ()))))

class Simulated(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Random(), 50)

    val_dataloader = test_dataloader = train_dataloader

class Cut(pl.LightningDataModule):
    def loader(self, *ends):
        return DataLoader(Subset(rows(500, 0), range(*ends)), 50)

    def train_dataloader(self):
        return self.loader(int(os.environ["TRAIN_TO"]))

    def val_dataloader(self):
        return self.loader(int(os.environ["VAL_FROM"]), 500)

def grouped():
    return [cardcp.Batch(x, y, group=i // 10) for i, (x, y) in enumerate(rows(400, 0))]

class Sub(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

class Module(pl.LightningDataModule):
    def __init__(self, shards):
        super().__init__()
        self.shards = shards

    def prepare_data(self):
        print(self.shards, file=open("prepared", "a"))

    def loader(self, n, seed):
        items, rank, size = rows(n, seed), self.trainer.global_rank, self.trainer.world_size
        if self.shards == "sampler":
            return DataLoader(items, 32, sampler=DistributedSampler(items, size, rank))
        if self.shards == "custom":
            return DataLoader(items, 32, sampler=Sub(items, size, rank))
        if self.shards == "subset":
            return DataLoader(Subset(items, range(rank, n, size)), 32)
        own = (rank, size) if self.shards == "stream" else (0, 1)
        return DataLoader(Strided(items, *own), 32)

    def train_dataloader(self):
        return self.loader(513, 0)

    def val_dataloader(self):
        return self.loader(101, 1)

    def test_dataloader(self):
        return self.loader(65, 2)
"""
BY_HAND = """
import sys, json, cardcp, lightning.pytorch as pl, torch, own
network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 1))
torch.nn.init.zeros_(network[1].weight), torch.nn.init.zeros_(network[1].bias)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
items = own.rows(5, 0)
(found,) = trainer.test(cardcp.PriorModule(network, "regression"), own.DataLoader(items, 2))
expected = items.tensors[1].square().mean().sqrt().item()
assert abs(found["prior/test_rmse"] - expected) < 1e-5, (found, expected)
"""
QUICK = ["backbone._target_=own.Net", "model.prior.lr=0.1", "model.diffusion.epochs=2"]


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "own", raising=False)
    (tmp_path / "own.py").write_text(OWN)


def metrics(folder):
    return json.loads((Path(folder) / "metrics.json").read_text())


def test_an_endless_dataset_needs_max_steps_and_is_split(call, monkeypatch):
    keys = "data._target_=own.Endless", *QUICK, "run=run"
    with monkeypatch.context() as patch:
        patch.setattr("cardcp.data.survey.MOST_ROWS", 300)
        call("train", *keys).refused("+trainer.max_steps")
    assert not Path("run").exists()
    call("train", *keys, "+trainer.max_steps=100").ok()
    found = metrics("run/calibration/cp-quantile-0.1")
    assert (found["n_test"], found["n_calibration"]) == (1280, 2304)
    assert found["coverage"] == pytest.approx(0.9, abs=0.04) and found["size"] < 0.6
    curve = pd.read_csv("run/logs/diffusion.csv").filter(like="validation_crps").dropna()
    assert len(curve) == 2 and curve.iloc[-1, 0] == pytest.approx(metrics("run")["crps"], rel=0.3)
    call("calibrate", "data._target_=own.Endless", QUICK[0], "run=run", "alpha=0.2").ok()
    Path("new.csv").write_text("a\n1\n")
    call("predict", QUICK[0], "run=run", "input=new.csv").refused("cardcp.load")


def test_the_parts_of_a_datamodule_stay_apart(call, monkeypatch):
    short = "model=prior", "model.prior.epochs=1", QUICK[0]
    assert "flatters" not in call("train", "data._target_=own.Simulated", *short).ok().err
    keys = "data._target_=own.Cut", *short, "run=run"
    monkeypatch.setenv("TRAIN_TO", "400")
    monkeypatch.setenv("VAL_FROM", "100")
    call("train", *keys).refused("trained on about")
    monkeypatch.setenv("VAL_FROM", "400")
    call("train", *keys).ok()
    monkeypatch.setenv("TRAIN_TO", "100")
    monkeypatch.setenv("VAL_FROM", "100")
    call("calibrate", *keys, "alpha=0.2").refused("rows have changed")


def test_cv_plus_keeps_a_datasets_groups_whole(call):
    keys = "model=prior", "model.prior.epochs=1", "model.prior.tiles=false", "method=cv_plus"
    with mock.patch.object(assessment, "cross_calibrate", wraps=assessment.cross_calibrate) as spy:
        call("train", "data._target_=own.grouped", *keys).ok()
    assert spy.call_args.args[2].bincount().tolist() == [10] * 29


def test_a_users_metrics_and_loss(call):
    keys = "data=diabetes", "model=prior", "model.prior.epochs=5", "run=run"
    loss = "model.prior.loss._target_=torch.nn.HuberLoss", "+model.prior.loss.delta=0.5"
    for name in ("rmse", "n_test", "coverage"):
        call("train", *keys, f"+metrics.{name}._target_=torchmetrics.R2Score").refused(
            "cardcp's own"
        )
    call("train", *keys, "+metrics.mine._target_=torch.nn.ReLU").refused("torchmetrics Metric")
    assert not Path("run").exists()
    call("train", *keys, *loss).ok()
    mae = "+metrics.mae._target_=torchmetrics.MeanAbsoluteError"
    assert "mae" in call("train", *keys, *loss, mae).ok().out  # of the model that it has already
    rows = safetensors.numpy.load_file("run/rows.safetensors")
    assert metrics("run")["mae"] == pytest.approx(np.abs(rows["mean"] - rows["y"]).mean())
    assert cardcp.load("run").predict(np.ones((1, 10))).shape == (1,)  # which needs no loss


def test_a_metric_of_classes_gets_probabilities(call):
    own = "_target_=torchmetrics.Accuracy", "task=multiclass", "num_classes=10"
    keys = "data=digits", "model=prior", "model.prior.epochs=2", "model.prior.trees=false"
    call("train", *keys, "run=run", *(f"+metrics.right.{key}" for key in own)).ok()
    assert metrics("run")["right"] == pytest.approx(metrics("run")["accuracy"])


def test_two_ranks_count_each_row_once_however_the_loaders_shard(torchrun, call, tmp_path):
    shards = "sampler", "custom", "subset", "stream", "none"
    keys = "data._target_=own.Module", *QUICK, "model.prior.epochs=16", "trainer=ddp_cpu"
    line = [*torchrun, "-m", *keys, f"+data.shards={','.join(shards)}"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sorted(Path("prepared").read_text().split()) == sorted(shards)  # on one rank alone
    runs = [path.parent for path in tmp_path.glob("runs/*/*/config.yaml")]
    assert len(runs) == len(shards)
    for run in runs:
        found = metrics(run / "calibration/cp-quantile-0.1")
        assert (found["n_calibration"], found["n_test"]) == (101, 65)
        assert found["size"] < 0.6 and found["coverage"] > 0.75
    call("calibrate", *keys[:2], f"run={runs[0]}", "alpha=0.2").ok()  # one rank finds the same rows


def test_trainer_test_does_not_count_the_rows_that_pad_its_shards(torchrun, tmp_path):
    (tmp_path / "by_hand.py").write_text(BY_HAND)
    line = [*torchrun[:-1], "by_hand.py"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
