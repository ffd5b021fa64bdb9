"""CV+ trains a model for each fold. f_φ's own folds are not reused, as they chose its epoch."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from torch import Tensor, nn

from cardcp.conformal.cv_plus import CVPlus
from cardcp.data.columns import Category
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows
from cardcp.data.splits import FEWEST_TRAINING_ROWS
from cardcp.data.tabular import Frame
from cardcp.errors import CardcpError
from cardcp.folds import Folds
from cardcp.models.base import MakeTrainer
from cardcp.randomness import derive_seed
from cardcp.runs.fitting import untrained
from cardcp.runs.novelty import Novelty
from cardcp.runs.predictor import Predictor
from cardcp.runs.registry import Registry


def cross_calibrate(
    predictor: Predictor, rows: Rows, groups: Tensor, registry: Registry, make_trainer: MakeTrainer
) -> None:
    """Train a model without each fold, and fit the predictor's CV+ to the rows held out."""
    method, model, held_out = predictor.method, predictor.model, []
    assert isinstance(method, CVPlus)
    for data, own in _outer_folds(rows, groups, method.folds, model.preprocessing, model.seed):
        data.job_ranks, data.progress = predictor.ranks, predictor.progress
        data.job_device = model._placed or data.job_device
        fold = untrained(predictor.description, data, registry)
        fold.model.fit(data, make_trainer)
        held_out.append(fold.place(data.job_device).joined(fold.loader(*own), "Calibration"))
        predictor.folds = nn.ModuleList([*predictor.folds, fold.model])
    method.calibrate_folds(held_out)
    if novelty := Novelty.halved(rows.x, model.preprocessing, trained=True):
        method.novelty = replace(novelty, grouped=len(groups.unique()) < len(groups)).tensors()
    predictor.finish_calibration(held_out, exchangeable=True)


def _outer_folds(
    rows: Rows, groups: Tensor, count: int, known: Preprocessing, seed: int
) -> Iterator[tuple[Frame, Rows]]:
    """Yield the data that each fold's model trains on, and the rows that it holds out."""
    folds = Folds.cross(groups, count, 1, derive_seed(seed, "outer")).held_out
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
        data.preprocessing = _with_refitted_effects(known, data.train_rows)
        yield data, rows.take(held_out)


def _with_refitted_effects(known: Preprocessing, rows: Rows) -> Preprocessing:
    """Refit the categories' target encoding on a fold's training rows, so that no y leaks."""
    features = [
        replace(column, effects=column._effects(x.long(), known.outcomes(rows.y))[:-1].tolist())
        if isinstance(column, Category) and column.effects
        else column
        for column, x in zip(known.features, rows.x.T, strict=True)
    ]
    return replace(known, features=features)
