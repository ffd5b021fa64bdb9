"""Tables that tally their rows: one for each inputs and outcome, with its count as the weight.

A fold that held such a row out would hold out every case of that outcome, and train on all those
of the others. So the cases are written out again, and fall into folds one by one.
"""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_pandas_object

MOST_ROWS = 8000  # that a tally becomes. Beyond that, each row stands for several cases
MOST_CASES = 10_000  # of the rarest outcome, by which scaled counts are still known


def copies(
    inputs: pd.DataFrame, outcomes: NDArray[np.generic], weights: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return how many rows each becomes: 1, unless the table is a tally. Only ratios matter."""
    x, y = (hash_pandas_object(each, index=False) for each in (inputs, pd.DataFrame(outcomes)))
    counts, ones = weights / weights.min(), np.ones(len(weights), np.int64)
    shared = all(each.duplicated(keep=False).mean() > 0.5 for each in (x, y))
    if not shared or pd.MultiIndex.from_arrays([x, y]).has_duplicates or 2 * len(y) > MOST_ROWS:
        return ones
    ratios = (Fraction(count).limit_denominator(MOST_CASES) for count in np.unique(counts))
    unit = math.lcm(*(ratio.denominator for ratio in ratios))
    if unit > MOST_CASES or not np.allclose(counts * unit, (counts * unit).round(), 0, 1e-7):
        return ones
    counts = (counts * unit).round()
    return np.ceil(counts * min(1, MOST_ROWS / counts.sum())).astype(np.int64)
