"""Categories: a training column fixes its levels, and later cells are only looked up in them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from cardcp.tables.cells import Cells, spell, tidy
from cardcp.tables.dates import CLOCK, time_of_day
from cardcp.tables.missing import ALWAYS, AMONG_VALUES
from cardcp.tables.spelling import commonest_spellings, fold

_TRUTHS = {  # as Excel saves them in German, French, Spanish and Italian
    **dict.fromkeys(["WAHR", "VRAI", "VERDADERO", "VERO"], "true"),
    **dict.fromkeys(["FALSCH", "FAUX", "FALSO"], "false"),
}
TRUTH = f"(?i:true|false)|{'|'.join(_TRUTHS)}"
_BITS = {"0": "false", "1": "true"}  # a data frame's bools become 0 and 1 in an array


class Levels:
    """The trained levels of a column, in which None is the level of missing values."""

    def __init__(self, levels: Sequence[str | None]) -> None:
        self.known = set(levels)
        words = [level for level in self.known if level is not None]
        self.missing = _missing_among(words) | {"NA"}
        shared = Counter(keys := [*map(_loose, words)])
        self.aliases = {k: word for k, word in zip(keys, words, strict=True) if shared[k] == 1}
        self.aliases |= {bit: word for bit, word in _BITS.items() if word in self.known}

    def find(self, text: str | None) -> str | None:
        """Return the level with this spelling, or else the only one that matches it loosely.

        A missing value gives None, and text that matches no level is returned as it is.
        """
        if text is None or text in self.known:
            return text
        if (number := _as_number(text, ",")) in self.known:
            return number
        return None if text in self.missing else self.aliases.get(_loose(text), text)


def to_levels(
    cells: Cells, decimal: str | None, *, training: bool, classes: bool = False
) -> ExtensionArray:
    """Return the cells as a category with sorted levels.

    In `training`, the whole column decides whether NA is missing and whether 1.50 is 1.5. For new
    rows, `Levels` decides. With `classes`, each level is named by its commonest spelling.
    """
    cells = cells.without(ALWAYS)
    text = cells.text.dictionary_encode()
    places, numbers = pd.factorize(cells.numbers)
    places[cells.written] = len(numbers) + text.indices.to_numpy()
    names = written = [*map(spell, numbers), *map(_word, text.dictionary.to_pylist())]
    missing = _missing_among(names) if training else frozenset()
    if training and not are_codes(names, decimal or "."):
        names = [_as_number(name, decimal or ".") for name in names]
    if classes:
        counts, shown = Counter[str](), dict[str, str]()
        for place, count in Counter(places[places >= 0].tolist()).most_common():
            if names[place] not in missing:
                counts[shown.setdefault(names[place], written[place])] += count
        usual = commonest_spellings(counts)
        names = [name if name in missing else usual[shown[name]] for name in names]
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
    """Return the spellings that mean missing among these words. As a country code, NA does not."""
    if (others := set(words) - AMONG_VALUES) and others <= {"true", "false"}:
        return AMONG_VALUES
    return frozenset() if all(re.fullmatch("[A-Z]{2}", w) for w in words) else frozenset({"NA"})


def are_codes(names: Iterable[str], decimal: str) -> bool:
    """Return whether two names differ only in trailing zeros, as the versions 3.1 and 3.10 do.

    1 and 1.0 do not count, since pandas writes whole numbers in both ways.
    """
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
    """Return a key that stays the same when a spreadsheet drops zeros or respells a time."""
    text = _as_number(fold(text), ",")
    if (":" in text or text.count(".") > 1) and re.fullmatch(CLOCK, text):
        return str(time_of_day(text))
    return text.lstrip("0") or "0" if text.isdigit() else text
