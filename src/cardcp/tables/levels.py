"""Categories: a training column fixes its levels, and later cells are only looked up in them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from cardcp.tables.cells import Cells, spell, tidy
from cardcp.tables.missing import ALWAYS, AMONG_VALUES

_TRUTHS = {  # as Excel saves them in German, French, Spanish and Italian
    **dict.fromkeys(["WAHR", "VRAI", "VERDADERO", "VERO"], "true"),
    **dict.fromkeys(["FALSCH", "FAUX", "FALSO"], "false"),
}
TRUTH = f"(?i:true|false)|{'|'.join(_TRUTHS)}"
_BITS = {"0": "false", "1": "true"}  # an array of numbers holds a frame's bools so


class Levels:
    """The trained levels of a column, in which None is the level of missing values."""

    def __init__(self, levels: Sequence[str | None]) -> None:
        self.known = set(levels)
        words = [level for level in levels if level is not None]
        self.aliases: dict[str, str | None] = dict.fromkeys(_missing_among(words) | {"NA"})
        self.aliases |= {_loose(word): word for word in reversed(words)}
        self.aliases |= {bit: word for bit, word in _BITS.items() if word in self.known}

    def find(self, text: str | None) -> str | None:
        """Return the level that is spelled so, or else one that a spreadsheet would save so."""
        if text is None or text in self.known:
            return text
        number = _as_number(text, ",")
        return number if number in self.known else self.aliases.get(_loose(text), text)


def to_levels(cells: Cells, decimal: str | None, *, training: bool) -> ExtensionArray:
    """Return the cells as a category with sorted levels.

    Only in training does the column as a whole say whether NA is missing and 1.50 is 1.5.
    """
    cells = cells.without(ALWAYS)
    text = cells.text.dictionary_encode()
    places, numbers = pd.factorize(cells.numbers)
    places[cells.written] = len(numbers) + text.indices.to_numpy()
    names = [*map(spell, numbers), *map(_word, text.dictionary.to_pylist())]
    missing = _missing_among(names) if training else frozenset()
    if training and not _are_codes(names, decimal or "."):
        names = [_as_number(name, decimal or ".") for name in names]
    levels = sorted(set(names) - missing)
    rank = {level: place for place, level in enumerate(levels)}
    ranks = np.array([*(rank.get(name, -1) for name in names), -1])
    return pd.Categorical.from_codes(ranks[places], pd.Index(levels, dtype=str))


def to_text(cells: Cells) -> ExtensionArray:
    """Return the cells as text, with 7.0 as "7" and nothing else parsed."""
    cells = cells.without(ALWAYS)
    words = pc.replace_substring_regex(cells.text, r"^(\d+)[.,]0$", r"\1")
    text = cells.spread(words.to_numpy(zero_copy_only=False), None)
    text[~np.isnan(cells.numbers)] = [spell(number) for number in cells.stored]
    return pd.array(text, dtype="string")


def _missing_among(words: Sequence[str]) -> frozenset[str]:
    """Among true and false None is missing, and among codes of two capitals NA is Namibia."""
    if (others := set(words) - AMONG_VALUES) and others <= {"true", "false"}:
        return AMONG_VALUES
    return frozenset() if all(re.fullmatch("[A-Z]{2}", w) for w in words) else frozenset({"NA"})


def _are_codes(names: Iterable[str], decimal: str) -> bool:
    """Return whether some differ only in trailing zeros. pandas alone writes 1 as 1.0."""
    spellings = defaultdict(set)
    for name in names:
        spellings[_as_number(name, decimal)].add(re.sub("[.,]0$", "", name).replace(",", "."))
    return any(len(each) > 1 for each in spellings.values())


def _word(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else _TRUTHS.get(text) or tidy(text)


def _as_number(text: str, decimal: str) -> str:
    is_number = re.fullmatch(rf"-?(0|[1-9][0-9]{{0,14}})[.{decimal}][0-9]+", text)
    return spell(float(text.replace(",", "."))) if is_number else text


def _loose(text: str) -> str:
    """Spreadsheets drop a code's leading zeros, and a number's trailing ones."""
    text = _as_number(text, ",")
    return text.lstrip("0") or "0" if text.isdigit() else text
