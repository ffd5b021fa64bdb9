"""A user's datasets, networks and Trainer on a CUDA device."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import cardcp

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::UserWarning")]
X = torch.randn(1500, 4, 2, generator=torch.Generator().manual_seed(0))
Y = X[..., 0].sum(1) + 0.1 * torch.randn(1500, generator=torch.Generator().manual_seed(1))
PARTS = TRAIN, CALIBRATION, TEST = torch.arange(1500).split([900, 300, 300])


class Recurrent(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 16, batch_first=True), nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.gru(x["past"] if isinstance(x, dict) else x)[1][0])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def packed(items):
    x, y = zip(*items, strict=True)
    return pack_sequence(x, enforce_sorted=False), torch.stack(y)


FORMS = {
    "tensor": TensorDataset,
    "tensor on the GPU": lambda x, y: TensorDataset(x.cuda(), y.cuda()),
    "dict": lambda x, y: DataLoader([({"past": a}, b) for a, b in zip(x, y, strict=True)], 64),
    "packed": lambda x, y: DataLoader(Stream([*zip(x, y, strict=True)]), 64, collate_fn=packed),
}


def regressor(backbone):
    short = {"prior_epochs": 20, "diffusion_epochs": 2, "settings": {"model.prior.lr": 0.02}}
    return cardcp.CARDRegressor(backbone=backbone, device="gpu", **short)


@pytest.mark.parametrize(
    ("form", "backbone"),
    [*((form, Recurrent) for form in FORMS), *((form, "auto") for form in [*FORMS][:3])],
)
def test_a_dataset_trains_on_a_gpu_and_predicts_alike_on_a_cpu(form, backbone, tmp_path):
    train, calibration, test = (FORMS[form](X[rows], Y[rows]) for rows in PARTS)
    model = regressor(backbone).fit(train).calibrate(calibration)
    ends = model.predict_interval(test)
    assert all(weight.is_cuda for weight in model.predictor_.parameters())
    assert model.covers(test).mean() > 0.8 and np.diff(ends).mean() < 1
    model.save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", backbone_class=Recurrent).set_params(device="cpu")
    np.testing.assert_allclose(loaded.predict_interval(test), ends, atol=0.03)


class Hooked(pl.LightningDataModule):
    def __init__(self, x):
        super().__init__()
        self.x, self.devices = x, set()

    def on_after_batch_transfer(self, batch, index):
        self.devices |= {part.device.type for part in batch}
        return batch[0], batch[1] + torch.full((1,), 100, device="cuda")

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.x[TRAIN], Y[TRAIN]), 64, True, pin_memory=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.x[CALIBRATION], Y[CALIBRATION]), 64)

    def test_dataloader(self):
        return DataLoader(TensorDataset(self.x[TEST], Y[TEST]), 64)


IMAGES = (Y.view(-1, 1, 1, 1) / 16 + 0.5).clamp(0, 1).expand(-1, 1, 8, 8)


@pytest.mark.parametrize(("x", "backbone"), [(X, "auto"), (X, Recurrent), (IMAGES, "auto")])
def test_a_datamodules_last_hook_sees_the_gpu(x, backbone):
    model = regressor(backbone).fit(data := Hooked(x)).calibrate(data)
    assert model.covers(data).mean() > 0.8 and data.devices == {"cuda"}
    assert np.abs(model.predict(Hooked(x)) - 100 - Y[TEST].numpy()).mean() < 0.5


@pytest.mark.parametrize("moved", [False, True], ids=["left to Lightning", "kept on the GPU"])
@pytest.mark.parametrize(
    ("target", "denoiser"),
    [
        (cardcp.Regression(), cardcp.MixtureDenoiser),
        (cardcp.Regression(), cardcp.MLPDenoiser),
        (cardcp.Classification(2), cardcp.MLPDenoiser),
    ],
)
def test_a_card_trained_by_hand(target, denoiser, moved, tmp_path):
    def trainer(**arguments):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        return pl.Trainer(accelerator="gpu", devices=1, **dict.fromkeys(quiet, False), **arguments)

    torch.manual_seed(0)
    y, network = Y if target.continuous else (Y > 0).long(), Recurrent(target.outputs)
    train, calibration, test = (DataLoader(TensorDataset(X[rows], y[rows]), 64) for rows in PARTS)
    prior = cardcp.Prior(target, network, inputs=16)
    card = cardcp.Card(target, prior, denoiser(16), cardcp.Schedule.cosine())
    card.to("cuda" if moved else "cpu")
    loss = nn.HuberLoss() if target.continuous else nn.CrossEntropyLoss(torch.ones(2))
    own = torchmetrics.R2Score() if target.continuous else torchmetrics.AUROC("binary")

    first = cardcp.PriorModule(network, target.task, loss=loss, metrics={"own": own}, lr=0.02)
    trainer(max_epochs=15).fit(first, train, calibration)
    card.prepare(X[CALIBRATION].cuda(), y[CALIBRATION].cuda())
    second = cardcp.DiffusionModule(card.denoiser, prior, metrics={"own": own.clone()})
    trainer(max_epochs=3).fit(second, train, calibration)
    for module in (first, second):
        assert trainer().test(module, test, verbose=False)[0][f"{module.stage}/test_own"] > 0.9
    assert torch.cat(trainer().predict(second, test)).shape == (300, 100, target.outputs)
    assert card.sample(X[:5], 7).shape == (5, 7, target.outputs)

    predictor = cardcp.Predictor(card).calibrate(calibration)
    found = predictor(X[TEST].cuda())
    assert {weight.is_cuda for weight in card.parameters()} == {moved}
    predictor.save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", backbone_class=network)
    for name in found.keys() & {"mean", "lower", "upper", "probabilities"}:
        torch.testing.assert_close(loaded(X[TEST])[name], found[name], rtol=0, atol=0.05)
