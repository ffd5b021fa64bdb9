"""The commands on a CUDA device. `pytest -m gpu` runs all such tests."""

import json
import multiprocessing
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cardcp import CARDRegressor
from cardcp.training.prior import PriorModule
from cardcp.training.stage import Stage

pytestmark = pytest.mark.gpu
PETS = ["data=folder", "data.path=pets", "model.prior.epochs=8", "model.diffusion.epochs=2"]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("model", "target"),
    [
        *((m, t) for m in ("card", "card_paper") for t in ("price", "kind", "[price,area]")),
        *((m, "price") for m in ("ensemble", "mc_dropout", "gcds", "pbp")),
    ],
)
def test_a_table_trained_on_a_gpu_predicts_alike_on_a_cpu(call, houses, model, target):
    houses().to_csv("houses.csv", index=False)
    keys = ["model.prior.epochs=20", "model.diffusion.epochs=3", "model.diffusion.timesteps=20"]
    keys += ["data=table", "data.path=houses.csv", f"data.target={target}", f"model={model}"]
    call("train", *keys, "n_samples=50", "method=ncp", "method.k=30", "trainer=gpu", "run=run").ok()
    for trainer in ("cpu", "gpu"):
        call(
            "predict", "run=run", "input=houses.csv", f"trainer={trainer}", f"output={trainer}.csv"
        ).ok()
    pd.testing.assert_frame_equal(pd.read_csv("cpu.csv"), pd.read_csv("gpu.csv"), rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ([], torch.bfloat16),
        (["trainer.precision=16-mixed"], torch.float16),
        (
            ["model=card_paper", "model.diffusion.timesteps=9", "model.prior.epochs=30"],
            torch.bfloat16,
        ),
    ],
)
def test_images_train_in_mixed_precision(call, draw_images, tmp_path, monkeypatch, keys, dtype):
    draw_images(tmp_path / "pets", count=60)
    loss, seen = PriorModule.training_loss, set()

    def watched(self, batch, weights):
        seen.add(
            (batch.x.device.type, torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda"))
        )
        return loss(self, batch, weights)

    monkeypatch.setattr(PriorModule, "training_loss", watched)
    call("train", *PETS, *keys, "trainer.workers=2", "run=run").ok()
    assert seen == {("cuda", dtype)} and torch.get_float32_matmul_precision() == "highest"
    assert read("run/metrics.json")["prior_accuracy"] > 0.9
    call("predict", "run=run", "input=pets", "output=gpu.csv").ok()
    call("predict", "run=run", "input=pets", "output=cpu.csv", "trainer=cpu").ok()
    on_gpu, on_cpu = (pd.read_csv(f"{name}.csv").iloc[:, 3:-2] for name in ("gpu", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02)


def test_batches_are_pinned_and_image_workers_persist(call, draw_images, tmp_path, monkeypatch):
    draw_images(tmp_path / "pets", count=60)
    pinned, workers = set(), []

    def watched(self, batch, index):
        if self.trainer.training:
            pinned.add((self.stage, batch.x.is_pinned(), batch.y.is_pinned()))
        if self.trainer.training and self.stage == "prior":
            workers.append({child.pid for child in multiprocessing.active_children()})
        return batch

    monkeypatch.setattr(Stage, "on_before_batch_transfer", watched)
    call("train", *PETS, "trainer.workers=2", "run=run").ok()
    assert pinned == {("prior", True, True), ("diffusion", True, True)}
    assert len(set.intersection(*workers)) >= 2


def test_a_loss_and_a_metric_of_ones_own(call, tiny):
    keys = ["model.prior.loss._target_=torch.nn.HuberLoss", "trainer=gpu"]
    call("train", *tiny, *keys, "+metrics.r2._target_=torchmetrics.R2Score", "run=run").ok()
    assert read("run/metrics.json")["r2"] > 0.1


def test_two_ranks(torchrun, draw_images, tmp_path):
    """With one GPU they share it, and Gloo takes NCCL's place."""
    draw_images(tmp_path / "pets", count=60)
    subprocess.run(
        [*torchrun, *PETS, "trainer=ddp", "run=run"],
        cwd=tmp_path,
        check=True,
        timeout=300,
    )
    assert read(tmp_path / "run/metrics.json")["accuracy"] > 0.9


BACKEND = """
import lightning.pytorch as pl, torch

class Backend(pl.Callback):
    def on_train_start(self, trainer, module):
        print("Gradients by", torch.distributed.get_backend_config(trainer.strategy.model.process_group))
"""  # noqa: E501


@pytest.mark.parametrize(
    "keys", [[], ["+trainer.strategy=ddp_find_unused_parameters_true"], ["-m", "seed=0,1"]]
)
def test_a_rank_with_its_own_gpu_sends_gradients_over_nccl(torchrun, tiny, tmp_path, keys):
    (tmp_path / "backend.py").write_text(BACKEND)
    line = [*torchrun[:-2], "--nproc-per-node=1", torchrun[-1], *keys, *tiny, "trainer=gpu"]
    line += ["+callbacks.own._target_=backend.Backend"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "cuda:nccl" in done.stdout, done.stdout + done.stderr


def test_an_estimator_takes_tensors_on_the_gpu():
    x = torch.randn(200, 2, device="cuda")
    model = CARDRegressor(prior_epochs=50, diffusion_epochs=3, device="gpu").fit(x, x[:, 0])
    assert np.abs(model.predict(x) - x[:, 0].cpu().numpy()).mean() < 0.2
