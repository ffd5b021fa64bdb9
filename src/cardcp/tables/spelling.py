"""One word in several spellings: the names of columns, levels, classes and segments."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from unicodedata import normalize

from cardcp.tables.cells import tidy


def fold(text: str) -> str:
    """Return text without its case, spacing, Unicode form and final full stop."""
    return _unspaced(text).casefold().rstrip(".") or text


def find_each(wanted: Sequence[str], given: Sequence[str]) -> list[list[int]]:
    """Return the places in `given` of each wanted name: exact matches, or else those after `fold`.

    A given name that exactly matches one wanted name is never matched to another.
    """
    exact, loose, taken = defaultdict(list), defaultdict(list), set(wanted)
    for place, name in enumerate(given):
        exact[name].append(place)
        if name not in taken:
            loose[fold(name)].append(place)
    return [exact[name] or loose[fold(name)] for name in wanted]


def commonest_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each spelling to the commonest one that is the same after `fold`.

    If no text has three letters in a row, they are codes such as AA, Aa and aa, and case counts.
    """
    key = fold if any(re.search(r"[^\W\d_]{3}", text) for text in counts) else _unspaced
    first: dict[str, str] = {}
    ordered = sorted(counts, key=lambda text: (-counts[text], text))
    return {text: first.setdefault(key(text), text) for text in ordered}


def _unspaced(text: str) -> str:
    return " ".join(normalize("NFKC", tidy(text)).split())
