"""Frequency tables, or tallies: one row for each distinct (x, y), with its count as the weight.

A fold that held out such a row would lose every case of that y at that x, and train on all the
cases of the other ys. So each row is repeated by its count, and the copies fall into folds singly.
"""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_pandas_object

MOST_ROWS = 8000  # that a tally becomes. Beyond that, each row stands for several cases
MOST_CASES = 10_000  # counts are recovered from rescaled weights if the least is at most this


def copies(
    inputs: pd.DataFrame, outcomes: NDArray[np.generic], weights: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return each row's number of copies: 1, unless the weights are a tally's (scaled) counts."""
    x, y = (hash_pandas_object(each, index=False) for each in (inputs, pd.DataFrame(outcomes)))
    shared = all(each.duplicated(keep=False).mean() > 0.5 for each in (x, y))
    is_tally = shared and 2 * len(y) <= MOST_ROWS
    counts = _counts(weights) if is_tally and pd.MultiIndex.from_arrays([x, y]).is_unique else None
    if counts is None:
        return np.ones(len(weights), np.int64)
    return np.ceil(counts * min(1, MOST_ROWS / counts.sum())).astype(np.int64)


def _counts(weights: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """Return the least whole numbers in the same ratios, if there are any."""
    if not (weights % 1).any():
        return weights / float(math.gcd(*map(int, weights)))
    ratios = weights / weights.min()
    unit = math.lcm(*(Fraction(r).limit_denominator(MOST_CASES).denominator for r in set(ratios)))
    counts = ratios * min(unit, MOST_CASES)
    return counts.round() if np.allclose(counts, counts.round(), 0, 1e-7) else None
