"""What a denoiser's training loss may call, and what it must not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import cardcp
from cardcp.denoisers.categorical import CategoricalDenoiser
from cardcp.denoisers.joint import JointDenoiser
from cardcp.denoisers.label_sets import LabelSetDenoiser
from cardcp.denoisers.paper import PaperDenoiser
from cardcp.distributions.units import Units
from cardcp.targets.multilabel import Multilabel

ZERO = torch.zeros(1, 1, dtype=torch.float64)
ZERO_IS_AN_ATOM = replace(Units.identity(1), atoms=ZERO, low=ZERO[0])
Y = torch.randn(100, 40, generator=torch.Generator().manual_seed(0))
CASES = {
    "one target": (cardcp.MixtureDenoiser, cardcp.Regression(), Y[:, :1]),
    "a common value": (cardcp.MixtureDenoiser, cardcp.Regression(), Y[:, :1].round()),
    "an atom": (
        lambda: cardcp.MixtureDenoiser(units=ZERO_IS_AN_ATOM),
        cardcp.Regression(1, ZERO_IS_AN_ATOM),
        Y[:, :1].relu(),
    ),
    "several targets": (lambda: JointDenoiser(8), cardcp.Regression(4), Y[:, :4]),
    "many targets": (lambda: JointDenoiser(8, 1), cardcp.Regression(40), Y),
    "classes": (CategoricalDenoiser, cardcp.Classification(3), Y[:, :3].argmax(1)),
    "labels": (LabelSetDenoiser, Multilabel(3), (Y[:, :3] > 0).float()),
    "mlp": (cardcp.MLPDenoiser, cardcp.Regression(), Y[:, :1]),
    "paper": (PaperDenoiser, cardcp.Regression(), Y[:, :1]),
}
READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__"}


class Waits(TorchFunctionMode):
    """Lists the calls that would make the CPU wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else (index,)
        if name in READS or any(getattr(part, "dtype", None) is torch.bool for part in parts):
            self.found.append(name)
        return function(*args, **(kwargs or {}))


def attached(case):
    new, target, _ = CASES[case]
    torch.manual_seed(0)
    return new().attach(target, cardcp.Schedule.cosine(), 2)


def loss(denoiser, y):
    rows = Y[:, -2:], torch.zeros(len(y), denoiser.target.outputs), y
    batch = (part.expand(denoiser.members, *part.shape) for part in rows)
    torch.manual_seed(0)  # for dropout
    return denoiser.loss(*batch, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("case", CASES)
def test_a_loss_never_waits_for_the_device_and_uses_every_trained_parameter(case):
    denoiser, y = attached(case), CASES[case][2]
    denoiser.prepare(y, torch.ones(denoiser.target.outputs))
    with Waits() as waits:
        losses = loss(denoiser, y)
    assert waits.found == []
    losses.mean().backward()  # DDP fails if a parameter gets no gradient
    assert all(each.grad is not None for each in denoiser.parameters() if each.requires_grad)

    loaded = attached(case)
    loaded.load_state_dict(denoiser.state_dict())
    assert loss(loaded, y).equal(losses)


class PredictsTheResidual(cardcp.Denoiser):
    """It uses only what `Denoiser.loss` documents."""

    def setup(self, inputs, outputs):
        width = inputs + 2 * outputs + 1
        self.net = nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, outputs))

    def velocity(self, r_t, time, context):
        return self.net(torch.cat([r_t, time, context], -1))

    def loss(self, x, f, y, generator):
        encoding = self.encode(x[0], f[0])
        assert encoding.scale[0].equal(self.error_scale)
        r_0 = ((self.target.y0(y[0]) - encoding.centre) / encoding.scale)[:, None].expand(-1, 4, -1)
        r_t, t, noise = self.schedule.diffuse(r_0, generator)
        a, b = self.schedule.scales(t)
        assert torch.allclose(r_t, a * r_0 + b * noise)
        return (self(r_t, t, encoding.context) - r_0).square().mean((1, 2))[None]


@pytest.mark.parametrize("classes", [False, True])
def test_a_loss_written_from_the_docs_learns(classes):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, size=(400, 1))
    y = x[:, 0] > 0 if classes else np.where(x[:, 0] > 0, 1, 0.1) * rng.normal(size=400)
    estimator = cardcp.CARDClassifier if classes else cardcp.CARDRegressor
    settings = {"model.prior.trees" if classes else "model.prior.tiles": False}
    settings |= {"model.diffusion.lr": 0.02}
    model = estimator(
        denoiser=PredictsTheResidual, prior_epochs=5, diffusion_epochs=60, settings=settings
    ).fit(x, y)
    if classes:
        assert model.predict([[-0.7], [0.7]]).tolist() == [False, True]
    else:
        narrow, wide = model.sample([[-0.7], [0.7]], 500).std(1)
        assert narrow < wide / 2
    assert model.validation_metrics_["denoiser_gain"] > 0  # better than Gaussian residuals
