"""The public parts, under a user's own Trainer and from the estimators."""

import sys
from importlib import import_module
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cardcp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] + 0.3 * torch.randn(400, generator=torch.Generator().manual_seed(1))
SHORT = {"prior_epochs": 10, "diffusion_epochs": 3}


def trainer(folder, **arguments):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return pl.Trainer(accelerator="cpu", default_root_dir=folder, **quiet | arguments)


def loaders(y):
    return [
        DataLoader(TensorDataset(X[rows], y[rows]), 64) for rows in torch.arange(400).split(300)
    ]


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "examples/own")])
    return import_module


@pytest.mark.parametrize("denoiser", [cardcp.MLPDenoiser, cardcp.MixtureDenoiser])
def test_both_modules_train_checkpoint_and_load(tmp_path, denoiser):
    def parts():
        network, target = nn.Linear(2, 1), cardcp.Regression()
        prior = cardcp.Prior(target, network, 2)
        return network, cardcp.Card(target, prior, denoiser(16), cardcp.Schedule.cosine())

    torch.manual_seed(0)
    network, card = parts()
    modules = {
        "prior": cardcp.PriorModule(network, "regression", lr=0.1),
        "diffusion": cardcp.DiffusionModule(card.denoiser, card.prior),  # before f_φ has trained
    }
    saved = {stage: ModelCheckpoint(monitor=f"{stage}/validation_loss") for stage in modules}
    for stage, module in modules.items():
        trainer(tmp_path, max_epochs=8, callbacks=[saved[stage]]).fit(module, *loaders(Y))
        card.prepare(X[300:], Y[300:])
    assert network.weight[0].tolist() == pytest.approx([1, 0], abs=0.1)
    draws = card.sample(torch.tensor([[2.0, 0.0]]), 2000)
    assert (draws.mean(), draws.std()) == pytest.approx((2, 0.3), abs=0.15)

    fresh, other = parts()
    loaded = cardcp.PriorModule.load_from_checkpoint(saved["prior"].best_model_path, network=fresh)
    assert loaded.hparams.lr == 0.1 and torch.equal(loaded(X), network(X))
    path = saved["diffusion"].best_model_path
    cardcp.DiffusionModule.load_from_checkpoint(path, denoiser=other.denoiser, prior=other.prior)
    torch.testing.assert_close(other.denoiser.state_dict(), card.denoiser.state_dict())
    (found,) = trainer(tmp_path).validate(loaded, loaders(Y)[1], verbose=False)
    assert found["prior/validation_loss"] == pytest.approx(saved["prior"].best_model_score)


def test_classes_with_no_validation_rows(tmp_path):
    torch.manual_seed(0)
    network, target, labels = nn.Linear(2, 2), cardcp.Classification(2), (X[:, 0] > 0).long()
    module = cardcp.PriorModule(network, "classification", lr=0.3)
    trainer(tmp_path, max_steps=40).fit(module, loaders(labels)[0])
    prior = cardcp.Prior(target, network, 2)
    card = cardcp.Card(target, prior, cardcp.MLPDenoiser(16), cardcp.Schedule.linear())
    module = cardcp.DiffusionModule(card.denoiser, prior, lr=0.01)
    trainer(tmp_path, max_epochs=10).fit(module, loaders(labels)[0])
    assert (card.predict(X[300:]).label == labels[300:]).double().mean() > 0.9


def test_our_datamodules_feed_anyones_trainer(tmp_path, own):
    data = own("friedman").Friedman(target="y", rows=500)
    module = cardcp.PriorModule(nn.Linear(6, 1), "regression", lr=0.1)
    trainer(tmp_path, max_epochs=10).fit(module, datamodule=data)
    x, y = next(iter(data.test_dataloader()))[:2]
    assert (module(x) - y).square().mean() < 0.6 * y.var()
    assert len(data.train_dataloader().dataset) + len(data.val_dataloader().dataset) == 360


def test_the_estimators_take_trainer_arguments(tmp_path):
    class Epochs(pl.Callback):
        def on_train_end(self, trainer, module):
            seen.append((module.stage, trainer.current_epoch))

    seen, stop = [], EarlyStopping("validation_loss", min_delta=9, patience=1)
    model = cardcp.CARDRegressor(trainer={"callbacks": [Epochs(), stop]}).fit(X, Y)
    assert seen == [("prior", 2), ("diffusion", 2)]
    model.save(tmp_path / "saved")
    assert np.array_equal(cardcp.load(tmp_path / "saved").predict(X), model.predict(X))


def test_objects_of_ones_own_are_used_and_load_again(tmp_path, own):
    gated, network = own("gated").Gated(7), nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 1))
    parts = {"denoiser": gated, "schedule": own("sigmoid").Sigmoid(50, 5.0), "backbone": network}
    model = cardcp.CARDRegressor(**parts, **SHORT).fit(X[:300], Y[:300])
    model.calibrate(X[300:], Y[300:], score=own("scaled").Scaled(alpha=0.1, tail=0.2))
    model.save(tmp_path / "saved")
    assert not list(gated.parameters())  # what was given is left as it was
    classes = {"denoiser_class": type(gated), "backbone_class": network}
    with pytest.raises(cardcp.CardcpError, match="score_class="):
        cardcp.load(tmp_path / "saved", **classes)
    loaded = cardcp.load(tmp_path / "saved", score_class=own("scaled").Scaled, **classes)
    assert np.array_equal(loaded.predict_interval(X), model.predict_interval(X))
    assert np.array_equal(loaded.trajectory(X[:2], 5), model.trajectory(X[:2], 5))  # its schedule


def test_a_dataset_of_images(tmp_path):
    labels = 5 + torch.arange(80) % 2
    pixels = torch.rand(80, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = (pixels + labels.view(-1, 1, 1, 1) - 5) / 2
    model = cardcp.CARDClassifier(**SHORT).fit(TensorDataset(pixels, labels), None)
    model.save(tmp_path / "saved")
    assert cardcp.load(tmp_path / "saved").predict(pixels).tolist() == labels.tolist()


@pytest.mark.parametrize("cls", [cardcp.CARDRegressor, cardcp.CARDClassifier])
def test_a_trajectory_runs_from_noise_to_the_draws(cls):
    numbers = cls is cardcp.CARDRegressor
    model = cls(**SHORT).fit(pd.DataFrame(X.numpy()), Y if numbers else Y > 0)
    paths, draws = model.trajectory(X[:3], 500, random_state=1), model.sample(X[:3], 500, 1)
    assert paths.shape == (3, 500, 17, *draws.shape[2:])
    np.testing.assert_allclose(paths[:, :, -1], draws, atol=0.01)
    start = model.predict(X[:3]) if numbers else model.predict_proba(X[:3])
    np.testing.assert_allclose(paths[:, :, 0].mean(1), start, atol=0.15)


def test_a_schedule_that_does_not_fall_is_refused():
    with pytest.raises(cardcp.CardcpError, match="must start at 1"):
        cardcp.Schedule(torch.linspace(1e-4, 0.02, 100))


@pytest.mark.parametrize(("shape", "classes"), [((3,), False), ((3, 8, 8), True)])
def test_a_model_of_ones_own_gets_plain_pairs_from_a_dataset(shape, classes):
    class Looking(cardcp.Card):
        def fit(self, data, make_trainer):
            for loader in data.train_dataloader(), data.val_dataloader():
                seen.append([torch.cat(each) for each in zip(*loader, strict=True)])
            super().fit(data, make_trainer)

    seen, x = [], torch.rand(100, *shape, generator=torch.Generator().manual_seed(0))
    y = torch.arange(100) % 2 if classes else x[:, 0]
    estimator = cardcp.CARDClassifier if classes else cardcp.CARDRegressor
    estimator(model=Looking, **SHORT).fit(torch.utils.data.TensorDataset(x, y))
    assert [(len(x), len(y)) for x, y in seen] == [(90, 90), (10, 10)]
    x, y = seen[0]
    assert x.shape[1:] == shape
    assert 0.9 < x.max() <= 1 if classes else torch.corrcoef(torch.cat([x, y], 1).T)[0, -1] > 0.9


def test_a_subclass_of_card_has_its_defaults_and_loads(tmp_path):
    class Same(cardcp.Card):
        pass

    own, usual = (cardcp.CARDRegressor(model=m, **SHORT).fit(X, Y) for m in (Same, "card"))
    own.save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", model_class=Same)
    assert np.array_equal(loaded.predict(X), usual.predict(X))
    with pytest.raises(cardcp.CardcpError, match="Give a Prior to"):
        cardcp.CARDRegressor(prior=cardcp.Prior).fit(X, Y)
