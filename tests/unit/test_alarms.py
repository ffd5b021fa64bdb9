"""How often the alarms fire by chance, the worst rows, and the formula of CV+."""

import warnings

import numpy as np
import pytest
import torch

from cardcp.conformal.chance import too_low
from cardcp.conformal.cv_plus import CVPlus
from cardcp.conformal.number_scores import Residual
from cardcp.data.columns import Category, Number
from cardcp.prediction import NumberPrediction
from cardcp.report.worst_rows import worst_rows
from cardcp.runs.novelty import Novelty
from cardcp.runs.watch import Watch


@pytest.mark.parametrize(("n", "m"), [(20, 5), (30, 3000), (1000, 30), (300, 300)])
def test_exchangeable_batches_raise_few_alarms(n, m):
    random, alarms = np.random.default_rng(0), np.zeros(2)
    for _ in range(300):
        x = torch.from_numpy(random.normal(size=(n + m, 3)))
        x[:, 1], x[:, 2] = x[:, 1].round(), x[:, 2].exp()  # ties, and a heavy tail
        watch = Watch(novelty := Novelty.halved(x[:n], None))
        watch.add(novelty(None, x[n:]))
        with warnings.catch_warnings(record=True, action="always") as said:
            watch.finish()
        covered = x[n:, 0] <= x[:n, 0].kthvalue(-(-9 * (n + 1) // 10)).values
        metrics = {"method": "cp", "alpha": 0.1, "n_level": n, "n_test": m}
        low = too_low(metrics | {"coverage": covered.double().mean().item()})
        alarms += [len(said), low]
    assert (alarms <= [6, 4]).all()  # their levels are 1% and 0.5%


def test_the_worst_rows_are_named_by_their_columns():
    random = np.random.default_rng(0)
    x = np.c_[random.integers(0, 10, 4000), random.integers(0, 2, 4000)].astype(float)
    covered = random.random(4000) < np.where((x[:, 0] >= 6) & (x[:, 1] == 1), 0.4, 0.95)
    found = worst_rows([Number("age"), Category("kind", ["a", "b"], [], [])], x, covered)
    assert set(found["worst_rows"].split(" and ")) == {"age ≥ 6", "kind is b"}
    assert found["worst_rows_coverage"] == pytest.approx(0.4, abs=0.07)


def test_cv_plus_by_hand():
    def points(*values):
        mean = torch.tensor(values).double()[:, None]
        return NumberPrediction(mean, torch.zeros(len(mean)).long())

    method = CVPlus(Residual(alpha=0.4), folds=2)
    method.calibrate_folds([(points(0, 0), points(1, -4).mean), (points(0, 0), points(2, 3).mean)])
    box = method.predict_folds([points(10), points(20)])  # of 6, 9, 17, 18 and 11, 14, 22, 23
    assert (box.lower.item(), box.upper.item()) == (9, 22)
