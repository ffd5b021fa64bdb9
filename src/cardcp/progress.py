"""How long work says how far it is, without knowing who watches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
"""Reports that this many more units of work are done."""

Progress = Callable[[str, int | None], AbstractContextManager[Advance]]
"""Opens a bar, given its label and its total number of units, if that is known."""


def ignore(units: int) -> None:
    """An `Advance` for work that nobody watches."""


@contextmanager
def silent(label: str, total: int | None) -> Iterator[Advance]:
    """A `Progress` that shows nothing."""
    yield ignore
