"""The columns of a table that give each row's segment and weight. They need not be inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cardcp import tables
from cardcp.data.context import as_segments, as_weights
from cardcp.data.names import find
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError
from cardcp.prediction import RowContext


@dataclass(frozen=True)
class ContextColumns:
    """The names of the segment's column and the weight's, or None."""

    by: str | None = None
    weights: str | None = None

    def kinds(self, known: Preprocessing) -> dict[str, Any]:
        """Return the kind to read each column as. One that is also an input keeps that kind."""
        by, weights = self._spelled(known)
        usual = {by: "category", weights: "number"}
        kinds = {name: known.kinds.get(name, kind) for name, kind in usual.items() if name}
        if kinds and not known.features:
            raise CardcpError("by and weights name a table's columns. Leave them out here.")
        for name in kinds.keys() & {target.name for target in known.targets}:
            raise CardcpError(f"{name} is the target, which new rows lack. Name another column.")
        return kinds

    def read(self, frame: Any, known: Preprocessing, segments: Sequence[str] = ()) -> RowContext:
        """Return the rows' segments and weights. Labels match `segments` in any spelling."""
        if not (kinds := self.kinds(known)):
            return RowContext()
        by, weighing = self._spelled(known)
        frame = tables.interpret(frame[[*kinds]], kinds, tables.Dialect(**known.source)).frame
        weights = as_weights(frame[weighing], len(frame)) if weighing else None
        if not by:
            return RowContext(weights=weights)
        labels, levels = frame[by], []
        if isinstance(labels.dtype, pd.CategoricalDtype):
            own = (getattr(each, "levels", []) for each in known.features if each.name == by)
            if not (levels := [*next(own, []), *segments]):
                labels = labels.map(tables.Levels([*labels.cat.categories]).find, "ignore")
        return RowContext(segments=as_segments(labels, len(frame), levels), weights=weights)

    def _spelled(self, known: Preprocessing) -> list[str | None]:
        """Return `by` and `weights`, in the model's spelling if it has those columns."""
        own = [each.name for each in (*known.features, *known.targets)]
        return [
            own[places[0]] if name and len(places := find(str(name), own)) == 1 else name
            for name in (self.by, self.weights)
        ]
