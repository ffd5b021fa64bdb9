"""The search for the worst-covered test rows, described by a table's own columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from cardcp.data.columns import Category, Column
from cardcp.report.formats import moment

FEWEST_ROWS, SMALLEST_SHARE = 20, 0.05  # that a condition must hold of the choosing half
CUTS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95)
MOST_ROWS, MOST_LEVELS = 20_000, 24


def worst_rows(columns: Sequence[Column], x: NDArray[Any], covered: NDArray[Any]) -> dict[str, Any]:
    """Return the conditions and their coverage, or nothing if the rows are too few.

    A random half of the rows choose the conditions. The other half measure the coverage, which
    the search therefore does not bias.
    """
    order = np.random.default_rng(0).permutation(len(x))[:MOST_ROWS]
    x, covered, choosing = x[order], covered[order], np.arange(len(order)) % 2 == 0
    missed = (covered[choosing].mean() - covered) * choosing  # misses beyond the average
    fewest, inside = max(FEWEST_ROWS, SMALLEST_SHARE * choosing.sum()), np.ones(len(x), bool)
    best, said = 0.0, list[str]()
    for _ in range(2):
        found = None
        for column, values in zip(columns, x.T, strict=True):
            for text, holds in _conditions(column, values, choosing):
                rows = inside & holds
                if (n := (rows & choosing).sum()) >= fewest and missed @ rows > best * n**0.5:
                    best, found = missed @ rows / n**0.5, (text, rows)
        if found:
            said, inside, best = [*said, found[0]], found[1], 1.2 * best  # a second must gain 20%
    measured = covered[inside & ~choosing]
    if not said or not len(measured):
        return {}
    return {
        "worst_rows": " and ".join(said),
        "worst_rows_coverage": float(measured.mean()),
        "n_worst_rows": len(measured),
    }


def worst_level(
    columns: Sequence[Column], x: NDArray[Any], covered: NDArray[Any], alpha: float
) -> dict[str, Any]:
    """Return the level whose coverage is least likely by chance, and how many were looked at.

    The levels are those of categories, and the values of numbers that have few.
    """
    found, looked_at = [], 0
    for column, values in zip(columns, x.T, strict=True):
        levels, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        if isinstance(column, Category):
            names = ["missing" if level is None else level for level in column.levels]
            names = [names[int(k)] if k < len(names) else "a rare or new value" for k in levels]
        elif column.kind == "number" and len(levels) <= min(MOST_LEVELS, len(x) / FEWEST_ROWS):
            names = ["missing" if np.isnan(level) else f"{level:.15g}" for level in levels]
        else:
            continue
        if len(levels) > 1:
            hits, looked_at = np.bincount(places, covered), looked_at + len(levels)
            k = (chances := binom.logcdf(hits.round(), counts, 1 - alpha)).argmin()
            found.append((chances[k], column.name, names[k], int(counts[k]), hits[k] / counts[k]))
    if not found:
        return {}
    _, name, level, count, coverage = min(found)
    return {
        "worst_level_column": name,
        "worst_level": level,
        "n_worst_level": count,
        "worst_level_coverage": float(coverage),
        "n_levels": looked_at,
    }


def _conditions(
    column: Column, values: NDArray[Any], choosing: NDArray[Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    name = column.name
    if isinstance(column, Category):
        for place, level in enumerate(column.levels[:MOST_LEVELS]):
            yield f"{name} is {'missing' if level is None else level}", values == place
        yield f"{name} has a rare or new value", values == len(column.levels)
        return
    yield f"{name} is missing", np.isnan(values)
    known = values[choosing & ~np.isnan(values)]
    for cut in np.unique(np.quantile(known, CUTS, method="lower")) if len(known) else ():
        shown = moment(cut, column.kind)
        yield f"{name} ≤ {shown}", values <= cut
        yield f"{name} ≥ {shown}", values >= cut
