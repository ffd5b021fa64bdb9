"""What every model must do, for every kind of target."""

from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from cardcp import CARDClassifier, CARDRegressor, load

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3))
TARGETS = {
    "one": 1000 + 50 * X[:, 0] + RNG.normal(size=150),
    "several": X[:, :2] * [1, 100] + RNG.normal(size=(150, 2)) / 10,
    "classes": np.digitize(X[:, 0], [-0.5, 0.5]) * 10 - 3,
}
TRAIN, TEST = slice(120), slice(120, None)
CASES = [
    (kind, target)
    for kind in ["prior", "card", "card_paper", "ensemble", "mc_dropout", "gcds", "pbp"]
    for target in TARGETS
    if kind not in ("gcds", "pbp") or target != "classes"
]
PRIOR_EPOCHS = {"prior": 6, "card": 6, "gcds": 120, "pbp": 5}


def estimator(kind, target, prior_epochs=None, diffusion_epochs=4, trainer=None, **settings):
    settings = {"n_samples": 50, "model.prior.batch_size": 16} | settings
    settings |= {"model.prior.epochs": prior_epochs or PRIOR_EPOCHS.get(kind, 30)}
    if kind.startswith("card"):
        settings |= {"model.diffusion.epochs": diffusion_epochs, "model.diffusion.timesteps": 40}
    cls = CARDClassifier if target == "classes" else CARDRegressor
    return cls(model=kind, trainer=trainer, settings=settings)


def outputs(model, x):
    classifies = isinstance(model, CARDClassifier)
    draws = model.model.startswith("card") or not (classifies or model.model == "prior")
    point = model.predict_proba(x) if classifies else model.predict(x)
    return [point, model.sample(x, 50)] if draws else [point]


def assert_same_in_any_batch(model):
    x = X[TEST][:9]
    whole = outputs(model, x)
    for rows in (slice(0, 1), slice(1, 8), slice(8, 9)):
        for expected, found in zip(whole, outputs(model, x[rows]), strict=True):
            np.testing.assert_allclose(found, expected[rows], atol=1e-3, rtol=1e-4)


def weights(folder):
    return load_file(Path(folder, "model/weights.safetensors"))


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def fitted(request):
    (kind, target), before = request.param, torch.random.get_rng_state()
    model = estimator(kind, target).fit(X[TRAIN], TARGETS[target][TRAIN])
    assert torch.equal(before, torch.random.get_rng_state())
    return model, TARGETS[target][TEST]


def test_it_learns_in_the_targets_own_units(fitted):
    model, y = fitted
    if model.model == "card_paper":  # its diffusion needs thousands of steps: see test_learning.py
        ends = model.trajectory(X[TEST], 100)[:, :, 0].mean(1)  # so judge f, where that starts
        predicted = model.classes_[ends.argmax(1)] if hasattr(model, "classes_") else ends
    else:
        predicted = model.predict(X[TEST])
    if isinstance(model, CARDClassifier):
        assert model.classes_.tolist() == [-3, 7, 17] and (predicted == y).mean() > 0.7
    else:
        assert (((predicted - y) ** 2).mean(0) < 0.2 * y.var(0)).all()


def test_a_row_gets_the_same_answer_in_any_batch(fitted):
    assert_same_in_any_batch(fitted[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "sampler"), [("card", "ode"), ("card", "ancestral"), ("card_paper", "ode")]
)
def test_it_does_with_any_sampler(kind, sampler, target):
    model = estimator(kind, target, 1, sampler=sampler, **{"sampler.steps": 10})
    assert_same_in_any_batch(model.fit(X[:60], TARGETS[target][:60]))


def test_a_saved_model_gives_the_same_answers(fitted, tmp_path):
    fitted[0].save(tmp_path)
    before, after = (outputs(each, X[TEST]) for each in (fitted[0], load(tmp_path)))
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize("kind", ["card", "card_paper"])
@pytest.mark.parametrize("target", ["one", "classes"])
def test_the_diffusion_stage_leaves_the_prior_alone(kind, target, tmp_path):
    priors = []
    for epochs in (1, 3):
        estimator(kind, target, 2, epochs).fit(X[:60], TARGETS[target][:60]).save(tmp_path)
        priors.append({k: v for k, v in weights(tmp_path).items() if k.startswith("prior.")})
    assert priors[0]
    torch.testing.assert_close(*priors, atol=0, rtol=0)


class Stop(pl.Callback):
    """Notes each stage's epochs in `seen`. It stops the stages in `pending` before their third."""

    seen, pending = [], set()

    def on_train_epoch_start(self, trainer, module):
        self.seen.append((module.stage, trainer.current_epoch))
        if trainer.current_epoch == 2 and module.stage in self.pending:
            self.pending.remove(module.stage)
            raise InterruptedError


@pytest.mark.parametrize(
    ("kind", "target", "stages"),
    [
        ("card", "one", ["prior", "diffusion"]),
        ("card_paper", "classes", ["prior", "diffusion"]),
        ("card_paper", "one", ["diffusion"]),
        ("mc_dropout", "one", ["prior"]),
        ("gcds", "one", ["prior"]),
    ],
)
def test_stopping_and_resuming_gives_the_same_weights(call, monkeypatch, kind, target, stages):
    monkeypatch.setattr("cardcp.training.callbacks.SECONDS_BETWEEN_CHECKPOINTS", 0)
    pd.DataFrame(X, columns=[*"abc"]).assign(y=TARGETS[target]).to_csv("rows.csv", index=False)
    keys = [
        "data=table",
        "data.path=rows.csv",
        "data.target=y",
        "data.test=0",
        "data.calibration=0",
    ]
    keys += [f"{key}={value}" for key, value in estimator(kind, target, 4).settings.items()]
    keys += [f"model={kind}", f"+callbacks.stop._target_={__name__}.Stop"]
    call("train", *keys, "run=unbroken").ok()
    Stop.seen, Stop.pending = [], {*stages}
    for _ in stages:
        assert call("train", *keys, "run=broken").code == 1
    call("train", *keys, "run=broken").ok()
    torch.testing.assert_close(weights("broken"), weights("unbroken"), atol=0, rtol=0)
    for stage in stages:
        assert [epoch for name, epoch in Stop.seen if name == stage] == [0, 1, 2, 2, 3]
        paths = (f"{run}/checkpoints/{stage}/last.ckpt" for run in ("broken", "unbroken"))
        states = (torch.load(path, weights_only=True)["state_dict"] for path in paths)
        torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "target"), [case for case in CASES if case[0] != "pbp"])
def test_every_weight_of_a_wide_table_gets_a_gradient_as_ddp_demands(kind, target):
    idle = []

    class Idle(pl.Callback):
        def on_after_backward(self, trainer, module):
            named = module.named_parameters()
            idle.append([name for name, p in named if p.requires_grad and p.grad is None])

    model = estimator(kind, target, 1, 1, {"callbacks": [Idle()], "max_steps": 1})
    model.fit(np.tile(X[:40], 44), TARGETS[target][:40])
    assert idle and not any(idle)


def test_33_rows_at_batch_size_32_and_one_row_to_predict():
    model = estimator("card_paper", "classes", 1, **{"model.diffusion.batch_size": 32})
    model.fit(X[:37], TARGETS["classes"][:37])  # 4 rows are held out, which leaves 33
    assert np.isfinite(model.predict_proba(X[:1])).all()


def test_a_constant_target_is_predicted():
    model = estimator("card", "one", 30).fit(X[:36], np.full(36, 2.5))
    assert np.abs(model.sample(X[TEST], 50) - 2.5).max() < 0.05


def test_an_extreme_input_cannot_throw_the_prior_far():
    y = TARGETS["one"]
    mean = estimator("prior", "one").fit(X, y).predict(1e6 * np.r_[np.eye(3), -np.eye(3)])
    assert np.abs(mean - (y.max() + y.min()) / 2).max() <= np.ptp(y) + y.std() / 4
