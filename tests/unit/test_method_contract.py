"""What every method must do, for every kind of target that it accepts."""

from functools import cache

import pytest
import torch

from benchmarks.coverage import draw_rows
from cardcp.conformal.builtin import SCORES, describe
from cardcp.conformal.cv_plus import CVPlus
from cardcp.errors import UnsuitableError
from cardcp.runs.calibrators import load_calibrator, save_calibrator
from cardcp.runs.registry import CONF, Registry

KINDS = sorted(path.stem for path in CONF.glob("method/*.yaml"))
USUAL = {"regression": "quantile", "classification": "raps", "multilabel": "worst_label"}
REFUSED = {
    "abstain": {"regression", "multilabel"},
    "classwise": {"regression", "multilabel"},
    "risk": {"regression", "classification"},
    "cv_plus": {"multilabel"},
    "naive": {"multilabel"},
}
CASES = [(kind, task) for kind in KINDS for task in USUAL if task not in REFUSED.get(kind, ())]
every_method = pytest.mark.parametrize(("kind", "task"), CASES)


@cache
def rows(task, seed):
    return draw_rows(task, 1200, torch.Generator().manual_seed(seed))


def new(kind, task, alpha=0.1):
    return Registry().cls("method", kind)(SCORES[USUAL[task]](alpha=alpha))


@cache
def calibrated(kind, task, alpha=0.1):
    method, (prediction, y) = new(kind, task, alpha), rows(task, 0)
    before = torch.random.get_rng_state()
    if isinstance(method, CVPlus):
        method.calibrate_folds([(prediction[k::5], y[k::5]) for k in range(5)])
    else:
        method.calibrate(prediction, y)
    assert torch.equal(before, torch.random.get_rng_state())
    return method


def region(method, prediction):
    if isinstance(method, CVPlus):
        return method.predict_folds([prediction] * 5)
    return method.predict(prediction)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", USUAL)
def test_it_refuses_only_the_targets_that_it_is_not_for(kind, task):
    try:
        new(kind, task).check_fits(task, has_distribution=True)
    except UnsuitableError as error:
        assert f"method={kind}" in str(error) and (kind, task) not in CASES
    else:
        assert (kind, task) in CASES


@every_method
def test_it_covers_exchangeable_rows_if_it_claims_to(kind, task):
    method, (prediction, y) = calibrated(kind, task), rows(task, 1)
    found = region(method, prediction)
    held = 1 - found.missed(y) if kind == "risk" else found.covers(y).double()
    assert method.guaranteed == (kind not in ("naive", "cv_plus", "abstain"))
    assert kind in ("naive", "abstain") or 0.86 < held.mean() < 0.96


@every_method
def test_a_smaller_alpha_gives_larger_regions(kind, task):
    alphas = (0.4, 0.1) if kind == "abstain" else (0.1, 0.03)  # these rows are seldom sure
    small, large = (region(calibrated(kind, task, a), rows(task, 1)[0]).size for a in alphas)
    assert small.mean() < large.mean() < torch.inf


@every_method
def test_a_rows_region_is_the_same_in_any_batch(kind, task):
    method, prediction = calibrated(kind, task), rows(task, 1)[0]
    whole = region(method, prediction).size
    for some in (torch.tensor([7]), torch.arange(40).flip(0)):
        torch.testing.assert_close(region(method, prediction[some]).size, whole[some])


@every_method
def test_it_is_the_same_after_saving(kind, task, tmp_path):
    method, (prediction, y) = calibrated(kind, task), rows(task, 1)
    save_calibrator(tmp_path, method, describe(method))
    loaded = load_calibrator(tmp_path, Registry())[0]
    ours, theirs = region(method, prediction), region(loaded, prediction)
    assert ours.size.equal(theirs.size) and ours.covers(y).equal(theirs.covers(y))
    assert loaded.fitted() == method.fitted()
