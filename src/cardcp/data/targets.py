"""Telling numbers from classes, and turning a table's target columns into y."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cardcp.data.preprocessing import Label
from cardcp.errors import CardcpError, warn
from cardcp.tables import Levels

MOST_CLASSES = 1000
MOST_TARGETS = 1000
FEW, SEVERAL = 5, 20
FLAGS = {
    "0": 0.0,
    "1": 1.0,
    "0.0": 0.0,
    "1.0": 1.0,
    "false": 0.0,
    "true": 1.0,
    "no": 0.0,
    "yes": 1.0,
}


def find_classes(targets: pd.DataFrame, task: str) -> list[Label] | None:
    """Return the classes in sorted order, or None if the targets are numbers or labels."""
    if task == "multilabel":
        return None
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
    if targets.shape[1] > 1 or values.dtype.kind in "mM":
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


def as_y(
    targets: pd.DataFrame, classes: Sequence[Label] | None, multilabel: bool = False
) -> Tensor:
    """Return numbers or 0/1 labels, shape (n, d), or each row's place among the classes, (n,)."""
    if multilabel:
        return torch.from_numpy(np.stack([_flags(values) for _, values in targets.items()], 1))
    if not classes:
        return torch.from_numpy(targets.to_numpy(np.float64, copy=True))
    labels = as_trained(targets.iloc[:, 0], classes)
    known: dict[Label, int] = {label: place for place, label in enumerate(classes)}
    places = labels.map(known.get)
    if places.isna().any():
        raise CardcpError(
            f"{targets.columns[0]} holds {labels[places.isna()].iloc[0]!r}, which is not one of "
            f"the model's {len(classes)} classes. Correct or remove those rows."
        )
    return torch.from_numpy(places.to_numpy(np.int64, copy=True))


def as_trained(labels: pd.Series, classes: Sequence[Label]) -> pd.Series:
    """Return labels with their text spelled as the classes are, or None where it means missing."""
    words: dict[Any, Any] = {str(c).lower() if isinstance(c, bool) else c: c for c in classes}
    levels = Levels([word for word in words if isinstance(word, str)])
    found = [levels.find(v) if isinstance(v, str) else v for v in labels.tolist()]
    return pd.Series([words.get(v, v) for v in found], labels.index, object)


def _flags(values: pd.Series) -> NDArray[np.float64]:
    codes, found = pd.factorize(values, use_na_sentinel=False)
    words = [str(value).strip().lower() for value in found]
    if wrong := [word for word in words if word not in FLAGS]:
        raise CardcpError(
            f"The label {values.name} holds {wrong[0]}. With several labels a row, each has a "
            "column of 0 and 1, false and true, or no and yes. Correct it."
        )
    return np.array([FLAGS[word] for word in words])[codes]


def _seem_classes(targets: pd.DataFrame) -> bool:
    """Words are classes. So are a few whole numbers, or several that are all common.

    Counts and ratings have rare values at their ends.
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
