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
MOST_CASES = 10_000  # of the rarest outcome, up to which counts are known after scaling


def copies(
    inputs: pd.DataFrame, outcomes: NDArray[np.generic], weights: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return how many rows each becomes: 1, unless the table is a tally. Only ratios matter."""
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
