"""Telling the kind of target from a table's columns."""

import pandas as pd

from cardcp.data.preprocessing import Label
from cardcp.errors import CardcpError, warn
from cardcp.targets import TARGETS, Target

MOST_CLASSES = 1000
MOST_TARGETS = 1000
FEW, SEVERAL = 5, 20  # distinct values: see `_seem_classes`


def find_target(targets: pd.DataFrame, task: str) -> Target:
    """Return the kind of target that is declared, or with `auto` the one that the columns show."""
    columns = [*targets.columns]
    if task == "classification" and len(columns) > 1:
        task = "multilabel"
    if task not in ("auto", "regression", "classification"):
        return TARGETS[task].of(columns)
    classes = find_classes(targets, task)
    return TARGETS["classification" if classes else "regression"].of(columns, classes)


def find_classes(targets: pd.DataFrame, task: str) -> list[Label] | None:
    """Return the classes in sorted order, or None if the targets are numbers."""
    name, values = targets.columns[0], targets.iloc[:, 0]
    if task == "regression" or (task == "auto" and not _seem_classes(targets)):
        _check_numbers(targets)
        if task == "auto" and targets.shape[1] > 1 and targets.isin([0, 1]).all(axis=None):
            warn(
                f"The {targets.shape[1]} targets hold only 0 and 1, and are taken as numbers. If "
                "they are labels, set data.task=multilabel. data.task=regression ends this warning."
            )
        return None
    levels = values.unique().tolist()
    if values.dtype.kind in "mM":
        raise CardcpError("Classification needs one target, of words or numbers. Set data.target.")
    if len(levels) < 2:
        raise CardcpError(
            f"{name} has only one class, {levels[0]}, so there is nothing to tell apart. "
            "Add rows of another, or choose another data.target."
        )
    if len(levels) > MOST_CLASSES:
        raise CardcpError(
            f"{name} has {len(levels):,} different values, and a table may have at most "
            f"{MOST_CLASSES:,} classes. Merge rare ones, or for numbers set data.task=regression."
        )
    if set(levels) == {"false", "true"}:  # the reader's words for all their spellings
        return [False, True]
    return sorted(int(v) if isinstance(v, float) and v.is_integer() else v for v in levels)


def _seem_classes(targets: pd.DataFrame) -> bool:
    """Words are classes. So are a few whole numbers, or several that are all common.

    Counts and ratings with several values have rare ones at their ends, and so stay numbers.
    """
    values = targets.iloc[:, 0]
    if targets.shape[1] > 1 or values.dtype.kind != "f":
        return targets.shape[1] == 1 and values.dtype.kind not in "mM"
    counts = values.value_counts()
    even = len(counts) <= SEVERAL and counts.min() >= max(5, counts.mean() / 5)
    whole = bool((values == values.round()).all())
    return whole and len(counts) > 1 and (len(counts) <= FEW or even)


def _check_numbers(targets: pd.DataFrame) -> None:
    if targets.shape[1] > MOST_TARGETS:
        raise CardcpError(
            f"There may be at most {MOST_TARGETS:,} targets. Name fewer, or for labels set "
            "data.task=multilabel."
        )
    for name, values in targets.items():
        if values.dtype.kind != "f":
            raise CardcpError(
                f"The target {name} holds {values.iloc[0]!r}, and regression needs numbers. "
                "Choose another data.target, or for one column of words data.task=classification, "
                "or for columns of yes and no data.task=multilabel."
            )
