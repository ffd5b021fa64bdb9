"""The test for training rows: its false alarms, its power, and what it tells of one row."""

import numpy as np
import pytest
import torch

from cardcp.data import trained_on
from cardcp.data.rows import Rows
from cardcp.data.trained_on import TrainedOn


def rows(cells):
    """Each cell is a row whose values no other has, so only the counts can explain a match."""
    x = torch.from_numpy(np.asarray(cells, float))[:, None]
    return Rows(x, x + 0.5)


@pytest.mark.parametrize("cells", [30, 1000, 5000, 10**6])
@pytest.mark.parametrize("m", [20, 300, 3000])
def test_independent_samples_of_any_two_distributions_pass(cells, m):
    random = np.random.default_rng(0)
    for power in (1, 4):
        known = TrainedOn.of(rows((cells * random.random(1000) ** power).round()))
        for other in (1, 1, 1, 4, 4, 4, 0.25, 0.25):
            assert not known.known_rows(rows((cells * random.random(m) ** other).round()))


@pytest.mark.parametrize(("m", "shared"), [(30, 30), (200, 50), (2000, 160)])
def test_a_share_of_training_rows_is_found(m, shared):
    for start in range(0, 500_000, 50_000):
        known = TrainedOn.of(rows(start + np.arange(5000)))
        found = known.known_rows(rows(start + 5000 - shared + np.arange(m)))
        assert found == pytest.approx(shared, rel=0.5)


def test_trying_values_does_not_single_out_a_row():
    known = TrainedOn.of(rows(np.arange(0, 100_000, 100)))
    hits = trained_on._hits(np.unpackbits(known.rows), rows(np.arange(100_000)).keys() + 1)
    assert hits[::100].mean() < 0.98 and 0.14 < hits.mean() < 0.19
    assert sum(each.numpy().nbytes for each in vars(known).values()) < 1100
