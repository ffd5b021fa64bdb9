"""Boosted trees, alone and in f_φ."""

import numpy as np
import pytest
import torch

from cardcp import CARDClassifier, load
from cardcp.folds import Folds
from cardcp.networks.trees import Trees


@pytest.mark.parametrize("classes", [2, 3])
def test_they_learn_the_chances_of_a_step(classes):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(4000, 3, generator=generator)
    chances = torch.tensor(
        [[0.1, 0.9, 0], [0.7, 0.3, 0]] if classes == 2 else [[0.1, 0.3, 0.6], [0.7, 0.2, 0.1]]
    )
    drawn = torch.rand(4000, 1, generator=generator)  # multinomial differs between torch's releases
    y = (drawn > chances[(x[:, 1] > 0.5).long()].cumsum(1)).sum(1)
    trees = Trees(5, classes)
    trees.fit(x, y, Folds.cross(torch.arange(4000), 5, 1, 0).held_out, generator)
    found = trees(torch.tensor([[0.5, 0.2, 0.5], [0.5, 0.8, 0.5]])).mean(0).softmax(1)
    torch.testing.assert_close(found, chances[:, :classes], atol=0.06, rtol=0)


def test_they_make_up_for_weak_networks_and_are_saved(tmp_path):
    x = np.random.default_rng(0).random((900, 2))
    y = np.digitize(x[:, 0], [0.2, 0.4, 0.6, 0.8]) % 2
    models = [
        CARDClassifier(model="prior", prior_epochs=1, settings={"model.prior.trees": trees})
        for trees in (False, None)
    ]
    without, with_them = (each.fit(x[:600], y[:600]).score(x[600:], y[600:]) for each in models)
    assert without < 0.8 < 0.9 < with_them
    models[1].save(tmp_path / "saved")
    alone = [load(tmp_path / "saved").predict_proba(x[row : row + 1])[0] for row in range(2)]
    np.testing.assert_allclose(alone, models[1].predict_proba(x[:9])[:2], rtol=1e-6)
