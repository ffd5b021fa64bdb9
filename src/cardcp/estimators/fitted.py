"""The state of a fitted `CARDRegressor` or `CARDClassifier`, and how it is saved and opened."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cardcp import files
from cardcp.data.columns import Number
from cardcp.data.trained_on import TrainedOn
from cardcp.estimators.inputs import Schema
from cardcp.outputs import saved_folder
from cardcp.runs.predictor import Predictor
from cardcp.runs.sharing import TRAINED_ON, trained_on
from cardcp.runs.tensors import write_tensors
from cardcp.tables.source import column_names

ESTIMATOR = "estimator.json"


@dataclass(frozen=True)
class Fitted:
    """A model, and the form of the arrays that it was given.

    Attributes:
        trained_on: Hashes by which `calibrate` recognises the training rows.
    """

    predictor: Predictor
    trained_on: TrainedOn
    schema: Schema

    @classmethod
    def open(cls, predictor: Predictor, folder: Path) -> tuple[Self, dict[str, Any]]:
        """Also return the constructor's arguments. A command's run gives just seed and model."""
        path, seen, settings = folder / ESTIMATOR, trained_on(folder), predictor.description
        known = predictor.model.preprocessing
        if not path.exists():
            arguments = {"random_state": settings["seed"], "model": settings["model"]["kind"]}
            return cls(predictor, seen, Schema.restored(None, known)), arguments
        stored = files.check_version(path, files.read_json(path))
        try:
            schema = Schema.restored(stored, known)
            return cls(predictor, seen, schema), stored["parameters"] | {"device": "auto"}
        except (KeyError, TypeError) as error:
            raise files.damaged(path, repr(error)) from error

    def plain_rows(self, x: Any) -> Tensor | None:
        """The fast path: return X as raw rows if it needs no parsing, and otherwise None."""
        if self._takes_plain_rows and type(x) is pd.DataFrame:
            x = x.to_numpy() if x.columns.tolist() == self.schema.x_labels else None
        if not self._takes_plain_rows or type(x) is not np.ndarray or x.dtype.kind not in "fiu":
            return None
        if not x.size or x.shape[1:] != (len(self.schema.columns),):
            return None
        rows = np.array(x, np.float64, order="C")
        return torch.from_numpy(rows) if np.isfinite(rows).all() else None

    @cached_property
    def _takes_plain_rows(self) -> bool:
        known = self.predictor.model.preprocessing
        names = [c.name for c in known.features if isinstance(c, Number) and not c.unused]
        whole = names == column_names(self.schema.columns) and len(names) == len(known.features)
        return whole and not known.source.get("missing")

    def save(self, folder: str | os.PathLike[str], arguments: Mapping[str, Any]) -> None:
        content = {
            "format_version": files.FORMAT_VERSION,
            "parameters": {**arguments, "random_state": self.predictor.model.seed},
            **asdict(self.schema),
        }
        with saved_folder(Path(folder).expanduser().resolve(), ESTIMATOR) as scratch:
            files.write_json(scratch / ESTIMATOR, content)
            write_tensors(scratch / TRAINED_ON, vars(self.trained_on))
            self.predictor.write(scratch)
