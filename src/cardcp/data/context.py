"""A user's segments and weights, checked, as the fields that a `Prediction` carries."""

from collections import Counter
from collections.abc import Collection
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from cardcp.conformal.limits import check_size
from cardcp.data.arrays import as_matrix
from cardcp.data.names import plain
from cardcp.errors import CardcpError
from cardcp.prediction import Segments
from cardcp.tables.levels import Levels
from cardcp.tables.spelling import commonest_spellings

MISSING = "(missing)"


def as_segments(by: Any, rows: int, known: Collection[str | None] = ()) -> Segments:
    """Name each row's segment, from labels of any type, or from several columns of them.

    A label's name does not depend on its dtype, so 1, 1.0 and "1" are one segment. Missing labels
    are a segment of their own. A single label stands for every row. A label that differs only in
    spelling joins the `known` segment, or else the commonest spelling among these rows.
    """
    by = plain(by)
    if isinstance(by, pd.DataFrame):
        by = by[sorted(by.columns, key=str)].itertuples(index=False)
    names = [*map(_name, by)] if pd.api.types.is_list_like(by) else [_name(by)] * rows
    if len(names) != rows:
        raise CardcpError(
            f"by has {len(names):,} labels, but there are {rows:,} rows. Give one for each."
        )
    counts, levels = Counter(names), Levels([*known])
    found = {name: levels.find(name) if known else name for name in counts}
    new = {name: counts[name] for name, level in found.items() if level == name not in levels.known}
    found |= commonest_spellings(new)
    own = {name: MISSING if level is None else level for name, level in found.items()}
    return Segments(np.array([own[name] for name in names], dtype=str))


def as_weights(weights: Any, rows: int) -> Tensor:
    """Return numbers of 0 or more, shape (n,), in float64."""
    values = as_matrix("weights", weights, rows, 1)[:, 0].double()
    check_size("weights", values)
    if (values < 0).any():
        raise CardcpError("weights has negative values. Give density ratios, which are 0 or more.")
    return values


def _name(label: Any) -> str:
    if isinstance(label, str):
        return label
    if isinstance(label, Tensor):
        return _name(label.tolist())
    if pd.api.types.is_list_like(label):
        parts = [*map(_name, label)]
        return parts[0] if len(parts) == 1 else str(tuple(map(str, parts)))
    if pd.isna(label):
        return MISSING
    if isinstance(label, date | np.datetime64):
        return str(pd.Timestamp(label)).removesuffix(" 00:00:00")
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
