import torch
from scipy import stats

from cardcp.randomness import RowRandom, row_keys

X = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_keys_follow_values_and_seed_but_not_position_or_dtype():
    keys = row_keys(X, 0)
    assert torch.equal(row_keys(X.flip(0).float(), 0), keys.flip(0))
    assert len(torch.cat([keys, row_keys(X, 1), row_keys(X.flip(1), 0)]).unique()) == 6000
    assert row_keys(torch.tensor([[0.0]]), 0) == row_keys(torch.tensor([[-0.0]]), 0)


def test_rows_of_small_whole_numbers_get_distinct_keys_and_uniform_numbers():
    keys = row_keys(torch.cartesian_prod(*[torch.arange(3.0)] * 8), 0)
    assert len(keys.unique()) == 3**8
    assert stats.kstest(RowRandom(keys, "a").uniform(1)[:, 0], "uniform").pvalue > 0.001


def test_streams_are_normal_and_independent():
    random = RowRandom(row_keys(X, 0), "a")
    z = torch.cat([random.normal(3), random.normal(3), RowRandom(row_keys(X, 0), "b").normal(3)], 1)
    assert stats.kstest(z.flatten(), "norm").pvalue > 0.001
    assert (z.T.corrcoef() - torch.eye(9)).abs().max() < 0.08
