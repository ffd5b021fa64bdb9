"""What every model must do, for every kind of target."""

import copy

import numpy as np
import pytest
import torch

from cardcp.diffusion.samplers import Ancestral, ClosedForm, ProbabilityFlow
from cardcp.diffusion.sampling import Sampling
from cardcp.prediction import ClassPrediction
from cardcp.runs import storage
from cardcp.runs.registry import Registry
from cardcp.training import callbacks
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import Hardware

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3))
TARGETS = {
    "one": 1000 + 50 * X[:, 0] + RNG.normal(size=150),
    "several": X[:, :2] * [1, 100] + RNG.normal(size=(150, 2)) / 10,
    "classes": np.digitize(X[:, 0], [-0.5, 0.5]) * 10 - 3,
}
RESUMED = [("card", "one"), ("card_paper", "classes")]
FOUR_EPOCHS = {"model.prior.epochs": 4}
CPU = Hardware(accelerator="cpu")
ODE = Sampling(ProbabilityFlow(16), 50)
CASES = [
    (kind, target)
    for kind in ["prior", "card", "card_paper", "ensemble", "mc_dropout", "gcds", "pbp"]
    for target in TARGETS
    if kind not in ("gcds", "pbp") or target != "classes"
]


def short(kind, epochs=4, prior_epochs=30):
    changes = {"model.prior.epochs": prior_epochs, "model.prior.batch_size": 16}
    if kind in ("gcds", "pbp"):
        changes |= {"model.prior.epochs": 120 if kind == "gcds" else 10}
    if kind.startswith("card"):
        changes |= {"model.diffusion.epochs": epochs, "model.diffusion.timesteps": 40}
    return changes


def outputs(prediction):
    if isinstance(prediction, ClassPrediction):
        return [prediction.logits, *([prediction.draw().y0] if prediction.draw else [])]
    return [prediction.mean, *([prediction.distribution.draws] if prediction.distribution else [])]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def fitted(request, untrained):
    kind, target = request.param
    before = torch.random.get_rng_state()
    model, data, settings = untrained(kind, X, TARGETS[target], short(kind), test=0.2)
    model.fit(data, Fitter(CPU))
    assert torch.equal(before, torch.random.get_rng_state())
    return model, data, settings


def test_it_learns_in_the_targets_own_units(fitted):
    model, data, _ = fitted
    prediction, y = model.predict(data.test_rows.x, ODE), data.test_rows.y
    assert len(prediction.features) == len(y)
    if data.preprocessing.classes:
        assert data.preprocessing.classes == [-3, 7, 17]
        logits = prediction.logits if prediction.prior_logits is None else prediction.prior_logits
        assert (logits.argmax(1) == y).double().mean() > 0.7
    else:
        mean = prediction.mean if prediction.prior_mean is None else prediction.prior_mean
        assert ((mean - y).square().mean(0) < 0.2 * y.var(0)).all()


@pytest.mark.parametrize(
    "sampling",
    [ODE, Sampling(Ancestral(10), 50), Sampling(ClosedForm(16), 50)],
    ids=["ode", "ancestral", "closed_form"],
)
def test_a_row_gets_the_same_answer_in_any_batch(fitted, sampling):
    model, data, _ = fitted
    x = data.test_rows.x[:15]
    whole = outputs(model.predict(x, sampling))
    for size in (1, 7):
        parts = [outputs(model.predict(rows, sampling)) for rows in x.split(size)]
        for expected, pieces in zip(whole, zip(*parts, strict=True), strict=True):
            torch.testing.assert_close(torch.cat(pieces), expected, atol=1e-3, rtol=1e-4)


def test_a_saved_model_gives_the_same_answers(fitted, tmp_path):
    model, data, settings = fitted
    storage.save_model(tmp_path / "model", model, settings)
    loaded = storage.load_model(tmp_path / "model", Registry())
    before, after = (outputs(each.predict(data.test_rows.x, ODE)) for each in (model, loaded))
    torch.testing.assert_close(before, after, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["card", "card_paper"])
@pytest.mark.parametrize("target", ["one", "classes"])
def test_the_diffusion_stage_leaves_the_prior_alone(untrained, kind, target):
    model, data, _ = untrained(kind, X, TARGETS[target], short(kind, prior_epochs=2))
    seen = {}

    class Watching(Fitter):
        def fit(self, label, module, *rest):
            seen[module.stage] = copy.deepcopy(model.prior.state_dict())
            super().fit(label, module, *rest)

    model.fit(data, Watching(CPU))
    torch.testing.assert_close(seen["diffusion"], model.prior.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "target", "stage"),
    [
        *((*case, stage) for case in RESUMED for stage in ("prior", "diffusion")),
        ("card_paper", "one", "diffusion"),
        ("mc_dropout", "one", "prior"),
        ("gcds", "one", "prior"),
    ],
)
def test_stopping_and_resuming_gives_the_same_weights(
    untrained, tmp_path, monkeypatch, kind, target, stage
):
    def fit(folder):
        model, data, _ = untrained(kind, X, TARGETS[target], short(kind) | FOUR_EPOCHS)
        model.fit(data, Fitter(CPU, tmp_path / folder))
        path = tmp_path / folder / stage / "last.ckpt"
        return model.state_dict(), torch.load(path, weights_only=True)["state_dict"]

    epochs = []

    def stop_once(self, trainer, module):
        if module.key == f"model.{stage}":
            epochs.append(trainer.current_epoch)
            if epochs == [0, 1, 2]:
                raise InterruptedError

    unbroken = fit("unbroken")
    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(callbacks.SaveLast, "on_train_epoch_start", stop_once)
    with pytest.raises(InterruptedError):
        fit("broken")
    torch.testing.assert_close(fit("broken"), unbroken, atol=0, rtol=0)
    assert epochs == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(("kind", "target"), [case for case in CASES if case[0] != "pbp"])
def test_every_weight_of_a_wide_table_gets_a_gradient_as_ddp_demands(untrained, kind, target):
    model, data, _ = untrained(
        kind, np.tile(X, 44), TARGETS[target], short(kind) | {"n_samples": 2}
    )
    idle = []

    class OneStep(Fitter):
        def fit(self, label, stage, batches, epochs):
            stage.generator = torch.Generator()
            stage.training_loss(next(iter(batches))).backward()
            idle.append(
                [n for n, p in stage.named_parameters() if p.requires_grad and p.grad is None]
            )

    model.fit(data, OneStep(CPU))
    assert idle and not any(idle)


def test_33_rows_at_batch_size_32_and_one_row_to_predict(untrained):
    changes = short("card_paper", prior_epochs=1) | {"model.diffusion.batch_size": 32}
    model, data, _ = untrained("card_paper", X[:37], TARGETS["classes"][:37], changes, test=0)
    model.fit(data, Fitter(CPU))  # 4 rows are held out, which leaves 33
    assert model.predict(data.train_rows.x[:1], ODE).logits.isfinite().all()


def test_a_constant_target_is_predicted(untrained):
    model, data, _ = untrained("card", X[:40], np.full(40, 2.5), short("card"))
    model.fit(data, Fitter(CPU))
    assert (model.predict(data.test_rows.x, ODE).distribution.draws - 2.5).abs().max() < 0.05


def test_an_extreme_input_cannot_throw_the_prior_far(untrained):
    model, data, _ = untrained("prior", X, TARGETS["one"], short("prior"))
    model.fit(data, Fitter(CPU))
    y = data.train_rows.y
    mean = model.predict(1e6 * torch.cat([torch.eye(3), -torch.eye(3)]), ODE).mean
    assert (mean - (y.max() + y.min()) / 2).abs().max() <= y.max() - y.min() + y.std() / 4
