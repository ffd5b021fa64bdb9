"""How often sets and intervals hold the truth, and how far chance alone moves that share."""

from scipy.stats import betabinom


def chance_range(rank: int, n_calibration: int, n_test: int) -> tuple[float, float]:
    """Return the central 95% of test coverage, for a threshold at `rank` among untied scores.

    The threshold's own coverage is Beta(rank, n + 1 - rank), and the test rows sample from that.
    """
    if rank > n_calibration:
        return 1.0, 1.0
    low, high = betabinom(n_test, rank, n_calibration + 1 - rank).ppf([0.025, 0.975])
    return float(low) / n_test, float(high) / n_test
