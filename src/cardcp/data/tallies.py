"""Tables that tally their rows: one for each inputs and outcome, with its count as the weight.

A fold that held such a row out would hold out every case of that outcome, and train on all those
of the others. So the cases are written out again, and fall into folds one by one.
"""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MOST_ROWS = 8000  # that a tally becomes. Beyond that, each row stands for several cases
MOST_CASES = 10_000  # of the rarest outcome, by which scaled counts are still known


def copies(
    inputs: pd.DataFrame, y: NDArray[np.generic], weights: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Return how many rows each becomes: 1, unless the table is a tally. Only ratios matter."""
    cells = pd.util.hash_pandas_object(inputs, index=False).to_numpy()
    outcomes = pd.DataFrame(y).assign(cell=cells)
    counts, ones = weights / weights.min(), np.ones(len(weights), np.int64)
    shared = outcomes["cell"].duplicated(keep=False).mean() > 0.5
    if not shared or outcomes.duplicated().any() or 2 * len(y) > MOST_ROWS:
        return ones
    ratios = (Fraction(count).limit_denominator(MOST_CASES) for count in np.unique(counts))
    unit = math.lcm(*(ratio.denominator for ratio in ratios))
    if unit > MOST_CASES:
        return ones
    counts = (counts * unit).round()
    return np.ceil(counts * min(1, MOST_ROWS / counts.sum())).astype(np.int64)
