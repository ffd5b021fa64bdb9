"""PIW, the t-test and their tables, against known answers."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from cardcp import CARDClassifier, CardcpError, Classification, Denoiser, Schedule
from cardcp.denoisers.categorical import class_posterior
from cardcp.diffusion.blurred import Blurred
from cardcp.metrics import confidence
from cardcp.prediction import ClassDraws, ClassPrediction


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def metrics_of(logits, y, y0=None, **fields):
    """Without `y0`, the draws are Gaussian."""
    keys, target = torch.arange(len(y)), Classification(logits.shape[1])
    fields |= {"gaussian_draws": 100 * (y0 is None), "draw": lambda: ClassDraws(y0.double())}
    return target.summary(target.by_row(ClassPrediction(logits, keys, **fields), y), y)


@pytest.mark.parametrize("count", [2, 41, 100])
def test_piw_is_a_quantile_range(count):
    draws = ClassDraws(normal(3, count, 4))
    expected = np.diff(np.quantile(draws.closeness, [0.025, 0.975], axis=1), axis=0)[0]
    np.testing.assert_allclose(confidence.piw(draws), expected)


def test_t_test_is_scipys_on_the_two_most_voted_classes():
    draws = ClassDraws(torch.tensor([0.2, 0.6, 0.55]) + 0.2 * normal(6, 100, 3), temperature=0.5)
    p = draws.probabilities.numpy()
    expected = stats.ttest_rel(p[..., 1], p[..., 2], axis=1).pvalue
    np.testing.assert_allclose(confidence.t_test(draws), expected)


def test_identical_draws_give_no_nan():
    y0 = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0]]).double()[:, None].repeat(1, 50, 1)
    np.testing.assert_allclose(confidence.t_test(ClassDraws(y0)), [0, 1], atol=1e-12)
    assert (confidence.piw(ClassDraws(y0)) == 0).all()


def test_gaussian_draws_have_the_labels_mean_and_total_variance_and_a_known_piw():
    p = torch.tensor([[0.7, 0.29, 0.01]]).double()
    draws = confidence.gaussian_draws(p, torch.tensor([5]), 50_000)
    total = 1 - p.square().sum().item()
    torch.testing.assert_close(draws.y0.mean(1), p, atol=0.01, rtol=0)
    assert draws.y0.var(1).sum() == pytest.approx(total, rel=0.02)
    squares = stats.ncx2(1, (1 - p[0].numpy()) ** 2 / (total / 3), scale=total / 3)
    expected = squares.ppf(0.975) - squares.ppf(0.025)
    np.testing.assert_allclose(confidence.piw(draws)[0], expected, rtol=0.03)


def test_a_certain_class_has_a_piw_of_zero_which_is_the_narrowest():
    metrics = metrics_of(1000 * torch.eye(3), torch.arange(3))
    assert (metrics["piw_correct"], metrics["accuracy_by_piw"], metrics["pavpu"]) == (0, 1, 1)
    assert metrics["auroc_piw"] is None  # there is no error to find


@pytest.mark.parametrize("classes", [2, 100])
def test_gaussian_draws_find_errors_as_the_probabilities_do(classes):
    logits = 4 * normal(400, classes)
    y = torch.multinomial(logits.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    metrics = metrics_of(logits, y, prior_logits=logits)
    assert metrics["accuracy_by_piw"] == pytest.approx(metrics["accuracy"], abs=0.04)
    assert metrics["piw_incorrect"] > 1.5 * metrics["piw_correct"]
    for key in ("auroc_piw", "auroc_t_test"):
        assert metrics[key] == metrics[f"prior_{key}"] == pytest.approx(metrics["auroc"], abs=0.03)


def test_the_tables_by_hand():
    sure, torn = torch.tensor([[0.9, 0.1]] * 100), torch.tensor([[0.9, 0.1], [0.1, 0.9]] * 50)
    logits, y = torch.tensor([[0.9, 0.1]] * 2 + [[0.6, 0.4]] * 2).log(), torch.tensor([0, 0, 0, 1])
    metrics = metrics_of(logits, y, torch.stack([sure, sure, torn, torn]), prior_logits=-logits)
    expected = {"accuracy": 0.75, "nll": -math.log(0.9 * 0.9 * 0.6 * 0.4) / 4, "ece": 0.1}
    expected |= {"piw_correct": 0.8 / 3, "piw_incorrect": 0.8, "pavpu": 0.75}
    expected |= {"accuracy_rejected": 1, "accuracy_not_rejected": 0.5, "n_not_rejected": 2}
    expected |= {"auroc": 5 / 6, "auroc_piw": 5 / 6, "auroc_t_test": 5 / 6}
    expected |= {"class_0_pavpu": 2 / 3, "class_0_n_not_rejected": 1, "class_0_piw_incorrect": None}
    expected |= {"class_1_piw_incorrect": 0.8, "worst_class_accuracy": 0, "best_class_accuracy": 1}
    expected |= {"prior_accuracy": 0.25, "prior_class_0_accuracy": 0, "prior_class_1_accuracy": 1}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_a_measure_that_means_nothing_is_null():
    logits, y = torch.tensor([[2.0, 1, -9]] * 4), torch.tensor([0, 0, 0, 1])
    soft = (logits[:, None] + normal(4, 100, 3)).softmax(-1)
    metrics = metrics_of(logits, y, soft)  # the ruled-out class has the narrowest PIW
    assert metrics["accuracy_by_piw"] is metrics["class_0_accuracy_by_piw"] is None
    assert metrics["piw_correct"] > 0
    metrics = metrics_of(logits, y, torch.eye(3)[soft.argmax(-1)])
    assert {metrics[key] for key in metrics if "piw" in key} == {None}
    assert metrics["auroc_t_test"] is not None


class OneHot(Denoiser):
    """The ideal denoiser around f_φ, whose last estimate is one-hot."""

    def setup(self, inputs, outputs):
        self.outputs, self.weight = outputs, torch.nn.Parameter(torch.ones(1))

    def forward(self, r_t, t, context):
        f = context[:, -self.outputs :]
        logits = class_posterior(self.weight * f.log(), f, r_t, *self.schedule.scales(t))
        return logits.softmax(-1) - f[:, None]

    def prepare(self, y, error_scale):
        """Keep the scale of 1."""


def test_one_hot_draws_have_no_piw_in_the_frame():
    x, settings = normal(60, 2).numpy(), {"sampler": "ancestral", "sampler.steps": 50}
    model = CARDClassifier(denoiser=OneHot(), prior_epochs=1, diffusion_epochs=1, settings=settings)
    table = model.fit(x, x[:, 0] > 0).confidence(x[:5])
    assert table.piw.isna().all() and table.p_value.between(0, 1).all()


def test_blur_is_the_sd_of_a_certain_draw():
    noises = iter(normal(11, 1, 5000, 2))
    draws = Blurred(10, 0.1)(lambda r, t: torch.ones_like(r), Schedule.linear(), noises.__next__)
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((1, 0.1), abs=0.003)
    with pytest.raises(CardcpError, match=r"sampler\.blur"):
        Blurred(10, -1)
