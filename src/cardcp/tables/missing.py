"""The spellings of a missing value."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cardcp.tables.cells import Cells, Floats

ALWAYS = frozenset(
    {"N/A", "n/a", "NaN", "nan", "NAN", "-nan", "NaT", "<NA>", "NULL", "null", r"\N", "?"}
    | {"#N/A", "#NA", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
)
# These mean missing among numbers or dates. In a category, "None", "Na" or "-" may be a level.
AMONG_VALUES = (
    ALWAYS
    | {
        case(word)
        for word in ("na", "n/a", "n.a.", "nan", "null", "none", "nil", "missing")
        for case in (str.lower, str.upper, str.capitalize)
    }
    | {"-", "--", "---", "–", "—", ".", ".."}
)


def blanked(cells: Cells, spellings: Sequence[str] | None) -> Cells:
    """Return the cells with the user's own spellings of a missing value blank."""
    if not spellings:
        return cells
    return replace(cells.without(spellings), numbers=blanked_numbers(cells.numbers, spellings))


def blanked_numbers(numbers: Floats, spellings: Sequence[str] | None) -> Floats:
    """Return the numbers with NaN for any that equals a spelling, so -999 covers -999.0."""
    for spelling in spellings or ():
        with suppress(ValueError):
            numbers = np.where(numbers == float(spelling), np.nan, numbers)
    return numbers
