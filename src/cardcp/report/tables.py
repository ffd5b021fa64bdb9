"""A table of text, as the terminal, the pages and LaTeX all take it."""

from collections.abc import Sequence
from dataclasses import dataclass


class Bold(str):
    """A cell with the best value."""

    style = "bold"


class Dim(str):
    """A cell that is not one of our results."""

    style = "dim"


ABSENT = Dim("–")


@dataclass(frozen=True)
class Table:
    """The columns listed in `words` are set flush left. The others hold numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    words: Sequence[int] = (0,)
    notes: Sequence[str] = ()


def elided(names: Sequence[str], most: int) -> str:
    """Join the first `most` names, and end in "…" if there are more."""
    return ", ".join(names[:most]) + ", …" * (len(names) > most)
