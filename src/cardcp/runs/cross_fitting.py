"""The outer folds of CV+. f_φ's own folds will not do, since their held-out rows steer training."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from torch import Tensor

from cardcp.data.columns import Category
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows
from cardcp.data.splits import FEWEST_TRAINING_ROWS
from cardcp.data.tabular import Frame
from cardcp.errors import CardcpError
from cardcp.folds import Folds
from cardcp.randomness import derive_seed
from cardcp.runs.settings import Settings


def outer_folds(
    rows: Rows, groups: Tensor, count: int, known: Preprocessing, settings: Settings
) -> Iterator[tuple[Frame, Rows]]:
    """Yield the data that each fold's model trains on, and the rows that it holds out."""
    folds = Folds.cross(groups, count, 1, derive_seed(settings["seed"], "outer")).held_out
    if not folds.any(1).all() or (~folds).sum(1).min() < FEWEST_TRAINING_ROWS:
        raise CardcpError(
            f"{len(groups):,} rows are too few for {count} folds, each of which must hold some out "
            f"and train on {FEWEST_TRAINING_ROWS}. Add rows, or change the number of folds."
        )
    for held_out in folds:
        kept = (~held_out).nonzero()[:, 0]
        data = Frame(frame=pd.DataFrame(), target=None)
        data.train_rows, data.task = rows.take(kept), known.task
        data.groups = groups[kept].unique(return_inverse=True)[1]
        data.preprocessing = _with_own_effects(known, data.train_rows)
        yield data, rows.take(held_out)


def _with_own_effects(known: Preprocessing, rows: Rows) -> Preprocessing:
    """A rare level's mean target would give a held-out row's y away."""
    features = [
        replace(column, effects=column._effects(x.long(), known.outcomes(rows.y))[:-1].tolist())
        if isinstance(column, Category) and column.effects
        else column
        for column, x in zip(known.features, rows.x.T, strict=True)
    ]
    return replace(known, features=features)
