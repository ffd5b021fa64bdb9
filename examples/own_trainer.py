"""Both stages under your own Trainer and DataLoaders. Then draws, and calibrated intervals."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cardcp

pl.seed_everything(0)
x = 4 * torch.rand(7000, 1) - 2
y = x.sin() + 0.1 * (3 + x) * torch.randn(7000, 1)  # the noise grows with x
train, validation, calibration, test = torch.arange(7000).split([4000, 1000, 1000, 1000])


def fit(module: pl.LightningModule, monitor: str) -> None:
    stop = EarlyStopping(monitor, patience=5)
    trainer = pl.Trainer(max_epochs=40, callbacks=[stop], logger=False, enable_checkpointing=False)
    trainer.fit(
        module,
        DataLoader(TensorDataset(x[train], y[train]), batch_size=256, shuffle=True),
        DataLoader(TensorDataset(x[validation], y[validation]), batch_size=1000),
    )


network = nn.Sequential(nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, 1))
target = cardcp.Regression(outputs=1)
prior = cardcp.Prior(target, network, inputs=1)
card = cardcp.Card(target, prior, cardcp.MLPDenoiser(width=64), cardcp.Schedule.cosine())

fit(cardcp.PriorModule(network, "regression", lr=0.01), "prior/validation_loss")
card.prepare(x[validation], y[validation])  # measures f_φ's error, the unit of the diffusion
fit(cardcp.DiffusionModule(card.denoiser, prior, lr=0.003, ema=0.98), "diffusion/validation_loss")

spread = card.sample(torch.tensor([[-1.5], [1.5]]), 1000).std(1)[:, 0]
print(f"Noise at x = -1.5 and 1.5: {spread[0]:.2f} and {spread[1]:.2f} (truly 0.15 and 0.45)")

predictor = cardcp.Predictor(card).calibrate(x[calibration], y[calibration], alpha=0.1)
found = predictor(x[test])
print(
    f"Coverage: {((found['lower'] <= y[test]) & (y[test] <= found['upper'])).double().mean():.1%}"
)
