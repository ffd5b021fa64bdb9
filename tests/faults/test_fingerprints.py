"""Saving a table again keeps its fingerprint, and changing any one value does not."""

import numpy as np
import pandas as pd
import torch
from hypothesis import given
from hypothesis import strategies as st

from cardcp.data.rows import same_rows, table_fingerprint

TABLES = st.tuples(st.integers(1, 3000), st.integers(2, 6), st.sampled_from([1e-60, 1, 1e9, 1e60]))


def of(values):
    return table_fingerprint(pd.DataFrame(values[:, 1:]), torch.from_numpy(values[:, :1]), None)


@given(TABLES, st.integers(0, 2**31))
def test_fifteen_digits_are_the_same_and_nine_are_not(table, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=table[:2]) * table[2]
    resaved = np.vectorize(lambda value: float(f"{value:.15g}"))(values)
    assert same_rows(of(values), of(resaved))
    resaved.flat[random.integers(values.size)] *= 1 + 2e-9
    assert not same_rows(of(values), of(resaved))
