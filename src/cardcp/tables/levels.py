"""Categories, whose levels are spelled one way however the table was saved."""

import re
from collections.abc import Container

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
_TRUTH = re.compile(TRUTH)
_CODE = re.compile("[A-Z]{2}")


def level_clues(cells: Cells) -> dict[str, str]:
    """Say whether any level is not a code of two capitals, and whether any is not a truth."""
    words = cells.text.unique().to_pylist()
    found = {
        "no codes": any(not _CODE.fullmatch(word) for word in words if word not in ALWAYS),
        "no truths": any(not _TRUTH.fullmatch(word) for word in words if word not in AMONG_VALUES),
    }
    found = dict.fromkeys(found, True) if len(cells.stored) else found
    found["truths"] = any(map(_TRUTH.fullmatch, words))
    return {clue: "" for clue, is_shown in found.items() if is_shown}


def to_levels(cells: Cells, decimal: str | None, clues: Container[str]) -> ExtensionArray:
    """Return the cells as a category with sorted levels.

    Among codes of two capitals NA is Namibia, and among true and false None is missing.
    """
    if "truths" in clues and "no truths" not in clues:
        cells = cells.without(AMONG_VALUES)
    cells = cells.without(ALWAYS | {"NA"} if "no codes" in clues else ALWAYS)
    text = cells.text.dictionary_encode()
    places, numbers = pd.factorize(cells.numbers)
    names = [spell(number) for number in numbers]
    names += [_level(word, decimal or ".") for word in text.dictionary.to_pylist()]
    places[cells.written] = len(numbers) + text.indices.to_numpy()
    levels = sorted(set(names))
    rank = {level: place for place, level in enumerate(levels)}
    ranks = np.array([*(rank[name] for name in names), -1])
    return pd.Categorical.from_codes(ranks[places], pd.Index(levels, dtype=str))


def to_text(cells: Cells) -> ExtensionArray:
    """Return the cells as text, with 7.0 as "7" and nothing else parsed."""
    cells = cells.without(ALWAYS)
    words = pc.replace_substring_regex(cells.text, r"^(\d+)[.,]0$", r"\1")
    text = cells.spread(words.to_numpy(zero_copy_only=False), None)
    text[~np.isnan(cells.numbers)] = [spell(number) for number in cells.stored]
    return pd.array(text, dtype="string")


def _level(text: str, decimal: str) -> str:
    if text.lower() in ("true", "false"):
        return text.lower()
    if re.fullmatch(rf"-?(0|[1-9][0-9]{{0,14}})[.{decimal}][0-9]+", text):
        return spell(float(text.replace(",", ".")))
    return _TRUTHS.get(text) or tidy(text)
