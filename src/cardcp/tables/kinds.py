"""Guessing what a column is from its cells and its name."""

import re
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from cardcp.errors import CardcpError
from cardcp.tables.cells import Cells, Mask, matches
from cardcp.tables.dates import CLOCK, DATE, DOTTED_DAY
from cardcp.tables.levels import are_codes
from cardcp.tables.missing import AMONG_VALUES
from cardcp.tables.numbers import are_numbers, stray_word

Kind = Literal["number", "category", "date", "time", "identifier", "class"]
"""The kind "class" is never guessed. A caller asks for it, and gets a number or a category."""

_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_ID = re.compile(r"(?i:(.*[ _.-])?(id|uuid|guid))|.*[a-z]I[Dd]|(?i:id[ _.-].*)")
_ROW_NUMBER = re.compile(r"(?i)#|index|idx|no\.?|nr\.?|row[ _.]?(id|names?|number|num|no)?")
_CODE = r"0\d+|\d{16,}"
_SLOTS = 24  # up to this many different times of day are a category
_WITH_UNIT = r"-?\d[\d.,]* ?[\pL°][\pL/²³.]{0,5}"


def guess_kind(cells: Cells, *, is_index: bool = False) -> Kind:
    """Return the kind of a whole column. `is_index` says that it comes first and has no name."""
    values = cells.without(AMONG_VALUES)
    if not values.count or _INDEX.fullmatch(cells.name):
        return "identifier"
    words = ~are_numbers(values.text)
    if not words.any():
        return _kind_of_numbers(values, is_index)
    if are_times(values):
        is_few = _distinct(values) <= _SLOTS and _kind_of_words(cells) == "category"
        return "category" if is_few else "time"
    if 2 * matches(values.text, DATE).sum() > values.count:
        return "date"
    if _is_named_as_id(cells.name) or is_index:
        return "identifier" if _distinct(values) == values.count else _kind_of_words(cells)
    _refuse_words_among_numbers(values, words)
    return _kind_of_words(cells)


def kind_of_classes(cells: Cells) -> Kind:
    """Return how to read classes: as text if a number would lose a zero, as in 01 or 3.10."""
    text = cells.without(AMONG_VALUES).text.unique()
    if not are_numbers(text).all() or matches(text, rf"{_CODE}|.*[.,]\d*[1-9]\d*0").any():
        return "category"
    return "category" if are_codes(text.to_pylist(), ",") else guess_kind(cells)


def are_times(cells: Cells) -> bool:
    """Return whether a column holds times of day, and cannot all be read as dates."""
    values = cells.without(AMONG_VALUES)
    are_clocks = 0 < values.count == matches(values.text, CLOCK).sum()
    return bool(are_clocks and not matches(values.text, DOTTED_DAY).all())


def _kind_of_numbers(cells: Cells, is_index: bool) -> Kind:
    is_whole = (np.floor(cells.stored) == cells.stored).all()
    if not is_whole or not matches(cells.text, r"-?\d+([.,]00?)?").all():
        return "number"
    if is_index or (_is_named_as_id(cells.name) and _distinct(cells) == cells.count):
        return "identifier"
    if _ID.fullmatch(cells.name) or matches(cells.text, _CODE).any():
        return _kind_of_words(cells)
    return "number"


def _kind_of_words(cells: Cells) -> Kind:
    """Return "identifier" if the words hardly ever repeat, and otherwise "category"."""
    is_prose = len(cells.text) and pc.mean(pc.utf8_length(cells.text)).as_py() > 50
    is_unique = _distinct(cells) > (0.5 if is_prose else 0.9) * cells.count
    return "identifier" if is_unique and cells.count >= 20 else "category"


def _refuse_words_among_numbers(cells: Cells, words: Mask) -> None:
    """Refuse numbers with a few words among them, but let 2, 4, "more" be a category."""
    numbers = cells.only(~words)
    are_rare = words.sum() <= max(0.05 * cells.count, 1) and numbers.count >= 3
    are_fractions = (cells.stored % 1).any() or matches(numbers.text, r".*[.,]\d*[1-9].*").any()
    are_many = _distinct(numbers) > (2 if are_fractions else 12)
    if are_rare or (are_many and len(cells.text.filter(words).unique()) <= 10):
        raise stray_word(cells, words, "a number")
    with_unit = matches(cells.text, _WITH_UNIT)
    if with_unit.sum() > 0.9 * cells.count and _distinct(cells) > 12:
        units = pc.replace_substring_regex(cells.text.filter(with_unit), r"^[-\d., ]+", "")
        if len(units.unique()) <= 2:
            raise CardcpError(
                f"{cells.quote(with_unit)}, which looks like a number with a unit. Remove the "
                "units, or name the column in data.categorical=[…] or data.ignore=[…]."
            )


def _is_named_as_id(name: str) -> bool:
    return bool(_ID.fullmatch(name) or _ROW_NUMBER.fullmatch(name))


def _distinct(cells: Cells) -> int:
    return len(cells.text.unique()) + len(np.unique(cells.stored))
