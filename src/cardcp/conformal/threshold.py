"""The threshold of split conformal prediction."""

import math
from fractions import Fraction

from torch import Tensor

FEWEST_ROWS_TO_TUNE = 200  # with fewer calibration rows, none are spent on tuning


def rank(n: int, alpha: float) -> int:
    """Return ⌈(n + 1)(1 - alpha)⌉, reading alpha as the decimal that was typed.

    In floating point, (n + 1)(1 - alpha) can land just above a whole number and cost a rank.
    """
    return math.ceil((n + 1) * (1 - Fraction(str(alpha))))


def rows_needed(alpha: float) -> int:
    """Return the fewest calibration rows that give a finite threshold."""
    return math.ceil(1 / Fraction(str(alpha))) - 1


def threshold(scores: Tensor, alpha: float) -> Tensor:
    """Return the ⌈(n + 1)(1 - alpha)⌉-th smallest of n scores, or infinity if n is too small.

    A new exchangeable score is at most this with probability at least 1 - alpha.

    Args:
        scores: Scores of the true labels, shape (n,).
        alpha: The share of misses allowed.
    """
    k = rank(len(scores), alpha)
    return scores.kthvalue(k).values if k <= len(scores) else scores.new_tensor(math.inf)
