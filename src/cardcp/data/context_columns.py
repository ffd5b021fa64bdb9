"""The columns of a table that give each row's segment and weight. They need not be inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cardcp import tables
from cardcp.data.context import as_segments, as_weights
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError
from cardcp.prediction import RowContext


@dataclass(frozen=True)
class ContextColumns:
    """Their names, or None."""

    by: str | None = None
    weights: str | None = None

    def kinds(self, known: Preprocessing) -> dict[str, Any]:
        """Return what each must be read as. An input is read as the model reads it."""
        usual = {self.by: "category", self.weights: "number"}
        kinds = {name: known.kinds.get(name, kind) for name, kind in usual.items() if name}
        if kinds and not known.features:
            raise CardcpError("by and weights name a table's columns. Leave them out here.")
        for name in kinds.keys() & {target.name for target in known.targets}:
            raise CardcpError(f"{name} is the target, which new rows lack. Name another column.")
        return kinds

    def read(self, frame: Any, known: Preprocessing, segments: Sequence[str] = ()) -> RowContext:
        """A label that a spreadsheet has respelled still finds its level, or one of `segments`."""
        if not (kinds := self.kinds(known)):
            return RowContext()
        frame = tables.interpret(frame[[*kinds]], kinds, tables.Dialect(**known.source)).frame
        weights = as_weights(frame[self.weights], len(frame)) if self.weights else None
        if not self.by:
            return RowContext(weights=weights)
        labels = frame[self.by]
        if isinstance(labels.dtype, pd.CategoricalDtype):
            own = (getattr(each, "levels", []) for each in known.features if each.name == self.by)
            find = tables.Levels([*next(own, []), *segments] or [*labels.cat.categories]).find
            labels = labels.map(find, na_action="ignore")
        return RowContext(segments=as_segments(labels, len(frame)), weights=weights)
