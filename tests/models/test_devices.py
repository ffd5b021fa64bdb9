"""Every default recipe runs on a device other than the CPU. A fake one finds mixed devices."""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from fake_device import CPU, DEVICE, MIXED, fake_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC, R2Score

import cardcp
from cardcp import CARDClassifier, CARDRegressor
from cardcp.targets import Regression

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(80, 3, generator=RANDOM)
Y = X[:, 0] + 0.3 * torch.randn(80, generator=RANDOM)
IMAGES = torch.rand(80, 1, 8, 8, generator=RANDOM)
SEQUENCES = torch.randn(80, 4, 2, generator=RANDOM)
CLASSES = (Y > 0).long() + (Y > 1)
SHORT = {"prior_epochs": 1, "diffusion_epochs": 1, "settings": {"n_samples": 20}}


class Own(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 4, batch_first=True), nn.Linear(4, outputs)

    def forward(self, x):
        return self.head(self.gru(x)[1][0])


RECIPES = {
    "one target": (CARDRegressor, X, Y, {}),
    "several targets": (CARDRegressor, X, torch.stack([Y, Y * X[:, 1]], 1), {}),
    "counts": (CARDRegressor, X, torch.poisson(Y.exp(), RANDOM), {}),
    "an atom": (CARDRegressor, X, Y.relu(), {}),
    "kriging": (CARDRegressor, X, Y, {"settings": {"model.prior.neighbours": 8}}),
    "classes": (CARDClassifier, X, CLASSES, {}),
    "labels": (CARDClassifier, X, (X > 0).long(), {}),
    "images": (CARDClassifier, IMAGES, CLASSES, {}),
    "images to numbers": (CARDRegressor, IMAGES, Y, {}),
    "an own backbone": (CARDRegressor, SEQUENCES, Y, {"backbone": Own}),
}


class Steps(pl.Callback):
    """Notes the device of each kind of step."""

    def __init__(self):
        self.seen = set()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.add((module.stage, "training", outputs["loss"].device))

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.add((module.stage, "validation", batch.y.device))


@pytest.fixture(autouse=True)
def on_the_fake_device():
    with fake_device():
        yield


def fitted(recipe, **trainer):
    cls, x, y, arguments = RECIPES[recipe]
    settings = SHORT["settings"] | arguments.get("settings", {})
    model = cls(trainer=trainer, **SHORT | arguments | {"settings": settings})
    return model.fit(x[:60], y[:60]), x[60:], y[60:]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_validates_and_predicts(recipe, tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)  # with one, validation also draws for the CRPS
    model, x, y = fitted(recipe, callbacks=[steps := Steps()], logger=logger)
    stages, kinds = ("prior", "diffusion"), ("training", "validation")
    assert steps.seen == {(stage, kind, DEVICE) for stage in stages for kind in kinds}
    x, y = x.to(DEVICE), y.to(DEVICE)
    assert model.calibrate(x, y).covers(x, y).mean() > 0.8
    assert np.isfinite(model.predict(x)).all() and np.isfinite(model.sample(x, 2)).all()
    assert {weight.device for weight in model.predictor_.parameters()} == {DEVICE}


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y + torch.zeros(y.shape),
        lambda y: y * torch.rand(1, device=y.device, generator=torch.Generator()),
        lambda y: torch.ones(2)[(y > 0).long()],
    ],
    ids=["tensor", "generator", "index"],
)
def test_a_planted_fault_is_found(fault, monkeypatch):
    loss = Regression.loss

    def faulty(outputs, y, *rest):
        return loss(outputs, fault(y), *rest)

    monkeypatch.setattr(Regression, "loss", staticmethod(faulty))
    with pytest.raises(RuntimeError, match=MIXED):
        fitted("an own backbone")


class Hooked(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.devices = set()

    def on_after_batch_transfer(self, batch, index):
        self.devices |= {part.device for part in batch}
        return batch

    def train_dataloader(self):
        return DataLoader(TensorDataset(SEQUENCES[:60], Y[:60]), 60)

    def val_dataloader(self):
        return DataLoader(TensorDataset(SEQUENCES[60:], Y[60:]), 50)

    test_dataloader = val_dataloader


@pytest.mark.parametrize("backbone", ["auto", Own])
def test_a_datamodules_last_hook_sees_the_device(backbone):
    model = CARDRegressor(backbone=backbone, **SHORT).fit(trained := Hooked())
    model.calibrate(new := Hooked())
    assert trained.devices == new.devices == {DEVICE}


@pytest.mark.parametrize(
    ("x", "backbone"),
    [
        (X, nn.Linear(3, 3)),
        (SEQUENCES, Own(3)),
        (IMAGES, nn.Sequential(nn.Flatten(), nn.Linear(64, 3))),
    ],
    ids=["table", "sequences", "images"],
)
def test_the_backbone_and_the_data_may_be_on_the_device_already(x, backbone):
    data = TensorDataset(x.to(DEVICE), CLASSES.to(DEVICE))
    model = CARDClassifier(backbone=backbone.to(DEVICE), **SHORT).fit(data)
    assert model.predict_proba(data).sum(1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("target", "y", "denoiser", "moved"),
    [
        (Regression(), Y, cardcp.MixtureDenoiser, False),
        (Regression(), Y, cardcp.MixtureDenoiser, True),
        (Regression(2), X[:, :2], cardcp.MLPDenoiser, True),
        (cardcp.Classification(3), CLASSES, cardcp.MLPDenoiser, True),
    ],
    ids=["left to Lightning", "one target", "several targets", "classes"],
)
def test_a_card_trained_by_hand(target, y, denoiser, moved, tmp_path):
    def trainer():
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        return pl.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(quiet, False))

    x, y, network = SEQUENCES[:20], y[:20], Own(target.outputs)
    loader, prior = DataLoader(TensorDataset(x, y), 20), cardcp.Prior(target, network, inputs=4)
    card = cardcp.Card(target, prior, denoiser(8), cardcp.Schedule.cosine())
    card.to(home := DEVICE if moved else CPU)
    loss = nn.HuberLoss() if target.continuous else nn.CrossEntropyLoss(torch.ones(3))
    own = R2Score() if target.continuous else AUROC("multiclass", num_classes=3)
    first = cardcp.PriorModule(network, target.task, loss=loss, metrics={"own": own})
    trainer().fit(first, loader, loader)
    card.prepare(x.to(DEVICE), y.to(DEVICE))
    second = cardcp.DiffusionModule(card.denoiser, prior, n_samples=4, metrics={"own": own.clone()})
    trainer().fit(second, loader, loader)
    for module in (first, second):
        assert f"{module.stage}/test_own" in trainer().test(module, loader, verbose=False)[0]
    assert trainer().predict(second, loader)[0].shape == (20, 4, target.outputs)

    predictor = cardcp.Predictor(card).calibrate(loader)
    predictor.save(tmp_path / "saved")
    assert {value.device for value in card.state_dict().values()} == {home}
    loaded = cardcp.load(tmp_path / "saved", backbone_class=network)
    torch.testing.assert_close(loaded(x), predictor(x.to(DEVICE)))


def test_a_forecaster_trains_and_draws_on_the_device():
    values = torch.randn(2, 120, generator=RANDOM).cumsum(1).numpy()
    frame = pd.DataFrame({"ds": pd.date_range("2024", periods=120), "a": values[0], "b": values[1]})
    frame, steps = frame.drop([30, 31, 70]), Steps()
    arguments = {"id": None, "target": ["a", "b"], "trainer": {"callbacks": [steps]}}
    model = cardcp.CARDForecaster(3, **arguments, **SHORT).fit(frame)
    assert np.isfinite(model.predict(frame).upper_b).all() and model.predictor_.device == DEVICE
    assert {("prior", "training", DEVICE), ("diffusion", "training", DEVICE)} <= steps.seen
