"""Which rows train, calibrate and test: at random, by group, by time, or by both."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cardcp.errors import CardcpError, warn

FEWEST_TRAINING_ROWS = 10

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Shares:
    """The sizes of a split. Each method returns the training, calibration and test row indices.

    Attributes:
        test: The share of all rows that test.
        calibration: The share of the other rows that calibrate.
        split: Seeds the choice.
        learns: Whether training rows are needed.
    """

    test: float
    calibration: float
    split: int
    learns: bool = True

    def at_random(self, order: Numbers, noun: str = "rows") -> list[Numbers]:
        """Test on the last rows of `order`."""
        train, kept = self._ends(len(order), noun)
        # Calibration rows must be exchangeable with training rows, whatever the file's order.
        others = np.random.default_rng(self.split).permutation(order[:kept])
        return [others[:train], others[train:], order[kept:]]

    def by_group(self, groups: Numbers) -> list[Numbers]:
        """Keep each group, numbered from 0, whole. The shares are of groups, not of rows."""
        random = np.random.default_rng(self.split)
        order, rows = random.permutation(groups.max() + 1), random.permutation(len(groups))
        return [rows[np.isin(groups[rows], part)] for part in self.at_random(order, "groups")]

    def by_time(self, times: NDArray[np.float64]) -> list[Numbers]:
        """Train on the earliest rows and test on the latest."""
        train, *later = np.split(times.argsort(kind="stable"), self._ends(len(times), "rows"))
        return [np.random.default_rng(self.split).permutation(train), *later]

    def by_group_and_time(self, groups: Numbers, times: NDArray[np.float64]) -> list[Numbers]:
        """Order the groups by their median time, and leave out rows in another part's period."""
        random = np.random.default_rng(self.split)
        order = random.permutation(groups.max() + 1)
        medians = pd.Series(times).groupby(groups).median().to_numpy()
        order = order[medians[order].argsort(kind="stable")]
        chosen = np.split(order, self._ends(len(order), "groups"))
        sizes = [np.isin(groups, own).sum() for own in chosen]
        periods = np.split(times.argsort(kind="stable"), np.cumsum(sizes[:2]))
        parts = [
            rows[np.isin(groups[rows], own)] for rows, own in zip(periods, chosen, strict=True)
        ]
        remedy = "To predict later rows of the same groups, set data.time alone."
        emptied = any(size and not len(rows) for size, rows in zip(sizes, parts, strict=True))
        if emptied or len(np.unique(groups[parts[0]])) < FEWEST_TRAINING_ROWS:
            raise CardcpError(f"The groups overlap too much in time to split by both. {remedy}")
        if lost := len(groups) - sum(map(len, parts)):
            warn(
                f"{lost:,} of {len(groups):,} rows are left out, since their group is in one part "
                f"of the split and their time in another. {remedy}"
            )
        return [random.permutation(parts[0]), *parts[1:]]

    def _ends(self, n: int, noun: str) -> tuple[int, int]:
        kept = round(n * (1 - self.test))
        train = kept - round(kept * self.calibration)
        if self.learns and train < FEWEST_TRAINING_ROWS:
            remedy = "Lower data.test or data.calibration" if n >= FEWEST_TRAINING_ROWS else ""
            raise CardcpError(
                f"Only {train} of the {n} {noun} are left for training, and "
                f"{FEWEST_TRAINING_ROWS} are needed. {remedy or f'Add more {noun}'}."
            )
        return train, kept
