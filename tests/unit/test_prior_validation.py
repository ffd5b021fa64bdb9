"""Validating an ensemble on each member's own rows gives the loss of validating it on all."""

import pytest
import torch

from cardcp.batch import Batch
from cardcp.folds import Folds
from cardcp.networks.mlp import MLP
from cardcp.training.prior import PriorModule


@pytest.mark.parametrize(("members", "times"), [(8, 2), (3, 1)])
def test_rows_that_a_member_trained_on_do_not_count(members, times):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(50, 4, generator=generator).tensor_split([3], 1)
    network, ids = MLP(3, 2, members, widths=[8], waves=2), torch.randperm(50, generator=generator)
    module = PriorModule(network, "regression", noise_weighting=1.0)
    module.folds = Folds.cross(torch.arange(50) // 3, members, times, seed=0)
    outputs, _ = module.validation_outputs(network, Batch(x, y, ids), generator)
    own, whole = (module.validation_loss(o, y, module.folds[ids]) for o in (outputs, network(x)))
    torch.testing.assert_close(own, whole)
    assert (outputs == 0).float().mean() > 0.4
