"""A `Card` that was trained by hand is tested, calibrated, saved and loaded."""

import copy
import json

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cardcp
from cardcp.metrics import CRPS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.randn(900, 2, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] + 0.3 * torch.randn(900, generator=torch.Generator().manual_seed(1))
TRAIN, HELD_OUT, CALIBRATION, TEST = torch.arange(900).split([400, 100, 199, 201])


class FromDict(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, outputs))

    def forward(self, x):
        return self.layers(x["values"])


def trainer(**arguments):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return pl.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **arguments)


def loader(rows, y=Y):
    return DataLoader([({"values": X[row]}, y[row]) for row in rows], 64)


def by_hand(target, y):
    torch.manual_seed(0)
    network = FromDict(target.outputs)
    prior = cardcp.Prior(target, network, inputs=3)
    card = cardcp.Card(target, prior, cardcp.MLPDenoiser(16, 1), cardcp.Schedule.cosine(), seed=3)
    trainer(max_epochs=6).fit(cardcp.PriorModule(network, target.task, lr=0.05), loader(TRAIN, y))
    card.prepare({"values": X[HELD_OUT]}, y[HELD_OUT])
    trainer(max_epochs=2).fit(cardcp.DiffusionModule(card.denoiser, prior), loader(TRAIN, y))
    return card


@pytest.fixture(scope="module")
def card():
    return by_hand(cardcp.Regression(), Y)


def test_it_is_calibrated_saved_and_loaded(card, tmp_path):
    predictor = cardcp.Predictor(card).calibrate(loader(CALIBRATION), alpha=0.1)
    own = predictor({"values": X[CALIBRATION]})
    inside = (own["lower"][:, 0] <= Y[CALIBRATION] + 1e-5) & (
        Y[CALIBRATION] - 1e-5 <= own["upper"][:, 0]
    )
    assert inside.sum() == 180  # ⌈(199 + 1) × 0.9⌉
    for _ in range(2):  # the second replaces the first
        predictor.save(tmp_path / "saved")
    with pytest.raises(cardcp.CardcpError, match="backbone_class="):
        cardcp.load(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", backbone_class=FromDict(1))
    assert isinstance(loaded, cardcp.Predictor)
    torch.testing.assert_close(loaded({"values": X[CALIBRATION]}), own, rtol=0, atol=0)
    torch.testing.assert_close(loaded(loader(CALIBRATION)), own, rtol=0, atol=1e-4)


def test_classes_get_sets(tmp_path):
    labels, x = (Y > 0).long(), {"values": X[TEST]}
    predictor = cardcp.Predictor(by_hand(cardcp.Classification(2), labels))
    assert predictor(x).keys() == {"probabilities", "label"}
    with pytest.raises(cardcp.CardcpError, match="from 0 to below 2"):
        predictor.calibrate(x, labels[TEST] + 1)
    predictor.calibrate({"values": X[CALIBRATION]}, labels[CALIBRATION]).save(tmp_path / "saved")
    sets = cardcp.load(tmp_path / "saved", backbone_class=FromDict(2))(x)["set"]
    assert torch.equal(sets, predictor(x)["set"])
    assert sets.gather(1, labels[TEST, None]).float().mean() > 0.83


def test_both_stages_test_and_predict(card):
    metrics = {"r2": torchmetrics.R2Score()}
    prior = cardcp.PriorModule(card.prior.network, "regression", metrics=metrics)
    (found,) = trainer().test(prior, loader(TEST), verbose=False)
    errors = torch.cat(trainer().predict(prior, loader(TEST)))[:, 0] - Y[TEST]
    assert found["prior/test_rmse"] == pytest.approx(errors.square().mean().sqrt())
    assert found["prior/test_r2"] == pytest.approx(1 - errors.square().mean() / Y[TEST].var(False))

    diffusion = cardcp.DiffusionModule(card.denoiser, card.prior, n_samples=50)
    (found,) = trainer().test(diffusion, loader(TEST), verbose=False)
    draws = torch.cat(trainer().predict(diffusion, loader(TEST)))
    assert draws.shape == (201, 50, 1)
    assert found["diffusion/test_crps"] == pytest.approx(CRPS()(draws, Y[TEST, None]))
    assert found["diffusion/test_crps"] == pytest.approx(0.3 / np.pi**0.5, rel=0.2)


def test_an_estimators_predictor_gives_its_answers(tmp_path):
    model = cardcp.CARDRegressor(prior_epochs=2, diffusion_epochs=1)
    model.fit(X[TRAIN], Y[TRAIN]).calibrate(TensorDataset(X[CALIBRATION], Y[CALIBRATION]))
    model.predictor_.save(tmp_path / "saved")
    found = cardcp.load(tmp_path / "saved")(X[TEST])
    assert np.array_equal(found["mean"][:, 0], model.predict(X[TEST]))
    assert np.array_equal(
        torch.cat([found["lower"], found["upper"]], 1), model.predict_interval(X[TEST])
    )


class Bare(cardcp.Denoiser):
    def velocity(self, r_t, time, context):
        return 0 * r_t


class Passing(cardcp.MLPDenoiser):
    def __init__(self, depth=1, **options):
        super().__init__(depth=depth, **options)


@pytest.mark.parametrize("denoiser", [Bare(), Passing(width=8)])
def test_a_denoiser_class_is_given_the_arguments_that_it_had(denoiser, tmp_path):
    target, network, x = cardcp.Regression(), nn.Linear(2, 1), torch.ones(3, 2)
    card = cardcp.Card(target, cardcp.Prior(target, network, 2), denoiser, cardcp.Schedule.cosine())
    (predictor := cardcp.Predictor(card)).save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", backbone_class=network, denoiser_class=type(denoiser))
    torch.testing.assert_close(loaded(x), predictor(x))


def test_a_denoiser_with_a_required_argument_can_be_copied():
    class Needy(cardcp.Denoiser):
        def __init__(self, width, *, depth=2):
            super().__init__()

    assert copy.deepcopy(Needy(8)).arguments == {"width": 8, "depth": 2}


def test_cv_plus_refuses_a_backbone_that_reads_no_table():
    x = np.random.default_rng(0).normal(size=(60, 3, 2)).astype("f")
    network = nn.Sequential(nn.Flatten(), nn.Linear(6, 1))
    model = cardcp.CARDRegressor(model="prior", prior_epochs=1, backbone=network)
    with pytest.raises(cardcp.CardcpError, match="is for tables"):
        model.fit_calibrate(x, x.sum((1, 2)), folds=2)


def test_batch_norm_keeps_its_momentum_and_frozen_statistics():
    norms = [nn.BatchNorm1d(2, momentum=momentum) for momentum in (0.01, 0.0, None)]
    module = cardcp.PriorModule(nn.Sequential(*norms, nn.Linear(2, 1)), "regression")
    trainer(max_epochs=1).fit(module, DataLoader(TensorDataset(X + 5, Y), 300))
    assert [norm.momentum for norm in norms] == [0.01, 0.0, None]
    assert (norms[0].running_mean > 4).all() and not norms[1].running_mean.any()


@pytest.mark.parametrize("kind", [cardcp.Classification, cardcp.Regression])
def test_a_target_takes_counts_and_names_from_arrays(kind):
    target = kind(torch.tensor([0, 1]).max() + 1, names=np.unique(["b", "a"]))
    assert json.dumps([target.outputs, target.names]) == '[2, ["a", "b"]]'
