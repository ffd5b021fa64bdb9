"""Indexing and concatenating dataclasses whose fields hold one entry for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rowwise:
    """A field is per-row if it is a tensor or has a `joined` method, and is not in `shared`."""

    shared: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the parts' rows, in order."""
        columns = {}
        for name, first in parts[0]._columns().items():
            join = torch.cat if isinstance(first, Tensor) else first.joined
            columns[name] = join([getattr(part, name) for part in parts])
        return replace(parts[0], **columns)

    def __getitem__(self, rows: Any) -> Self:
        return self.map(lambda column: column[rows])

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Apply a function to each per-row field."""
        return replace(self, **{name: function(each) for name, each in self._columns().items()})

    def _columns(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in self.shared}
        return {k: v for k, v in own.items() if isinstance(v, Tensor) or hasattr(v, "joined")}
