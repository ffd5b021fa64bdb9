"""Progress callbacks, so that slow work can report without importing the terminal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
"""Reports that this many more units of work are done."""

Progress = Callable[[str, int | None], AbstractContextManager[Advance]]
"""Opens a bar, given its label and its total number of units, if that is known."""


def ignore(units: int) -> None:
    """An `Advance` that does nothing."""


@contextmanager
def silent(label: str, total: int | None) -> Iterator[Advance]:
    """A `Progress` that shows nothing."""
    yield ignore
