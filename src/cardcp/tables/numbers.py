"""Numbers as people write them: either decimal mark, thousands, currency and percent."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cardcp.errors import CardcpError
from cardcp.tables.cells import Cells, Evidence, Floats, Mask, matches, to_mask
from cardcp.tables.dialect import DECIMALS, Dialect
from cardcp.tables.missing import AMONG_VALUES, blanked_numbers

_GAP = "[ \u00a0\u2009\u202f]"
_SIGNS, _CODES = "$€£¥₹₩₽₺₪", "(?:USD|EUR|GBP|CHF|JPY)"
_CURRENCY = rf"(?:(?:US|R|A|C)\$|[{_SIGNS}]|{_CODES} | {_CODES})"
# Each currency's spellings. A bare $ is taken for the US dollar.
_CURRENCIES = [r"(?:^|[^RAC])\$|USD", r"R\$", r"A\$", r"C\$", "€|EUR", "£|GBP", "¥|JPY", "CHF"]
_CURRENCIES += "₹₩₽₺₪"
_EXPONENT = r"(?:[eE][-+−]?\d{1,3})"
_INFINITY = "(?i:[-+]?inf(?:inity)?)"
_THOUSANDS_OR_FRACTION = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}[^\d.,]*"


def _grammar(mark: str, other: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}(?:(?:[{other}'’]|{_GAP})\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    digits = rf"(?:(?:\d+|{thousands}|{lakhs})(?:[{mark}]\d*)?|[{mark}]\d+)"
    amount = rf"(?:{digits}|{_CURRENCY}{_GAP}*[-−]?{digits}|{digits}{_GAP}?(?:{_CURRENCY}|%))"
    return rf"[-+−–]?(?:{amount}|{digits}{_EXPONENT})|\({amount}\)|{digits}-|{_INFINITY}"


_GRAMMAR = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_PLAIN = {m: rf"-?(?:0|[1-9]\d{{0,14}})(?:[{m}]\d+(?:[eE][-+]?\d\d?)?)?" for m in ".,"}
NUMBER = "|".join(_GRAMMAR.values())


def are_numbers(text: pa.Array) -> Mask:
    """Return which strings are numbers, with either decimal mark."""
    plain = matches(text, "|".join(_PLAIN.values()))
    return plain if plain.all() else matches(text, NUMBER)


def mark_evidence(cells: Cells) -> dict[str, Evidence]:
    """Return the evidence for a decimal point, for a decimal comma, and for unclear marks."""
    point, comma = (_fits(cells.text, mark) for mark in ".,")
    found = {"point": point & ~comma, "comma": comma & ~point}
    if (point & comma).any():
        unclear = point & comma & matches(cells.text, _THOUSANDS_OR_FRACTION)
        dotted = to_mask(pc.match_substring(cells.text, "."))
        found |= {"point or thousands": unclear & dotted, "comma or thousands": unclear & ~dotted}
    return cells.evidence(found)


def to_numbers(cells: Cells, dialect: Dialect) -> Floats:
    """Return the cells as finite numbers or NaN. True is 1 and false is 0."""
    cells, mark = cells.without(AMONG_VALUES), dialect.decimal or "."
    numbers = cells.spread(_parse(cells, mark), cells.numbers)
    numbers = blanked_numbers(numbers, dialect.missing)
    if np.isinf(numbers).any():
        row = int(np.isinf(numbers).argmax())
        raise CardcpError(
            f"{cells.quote_row(row, str(numbers[row]))}, and numbers must be finite. Correct it, "
            f"or set data.missing=[{numbers[row]}] to read it as missing."
        )
    return numbers


def compact(cells: Cells) -> Cells:
    """Convert a long column's plain numbers from text to floats, which halves time and memory.

    Unclear cells such as 1.234 stay text, and so does one cell that shows the decimal mark, so that
    `mark_evidence` still finds them.
    """
    if len(cells.text) < 256:
        return cells
    sample = cells.text[:64]
    mark = "," if pc.any(pc.match_substring(sample, ",")).as_py() else "."
    if not matches(sample, _PLAIN[mark]).any():
        return cells
    plain = matches(cells.text, _PLAIN[mark]) & ~_ends_like_thousands(cells.text, mark)
    marked = plain & to_mask(pc.match_substring(cells.text, mark))
    plain[marked.argmax()] &= not marked.any()
    if plain.mean() < 0.5:
        return cells
    numbers = cells.numbers.copy()
    numbers[cells.spread(plain, False)] = _floats(cells.text.filter(plain), mark)
    return replace(cells.only(~plain), numbers=numbers)


def stray_word(cells: Cells, strays: Mask, expected: str) -> CardcpError:
    """Return the error for cells that are not what the rest of their column is."""
    others = f" (nor are {strays.sum() - 1} more)" if strays.sum() > 1 else ""
    return CardcpError(
        f"{cells.quote(strays)}, which is not {expected}{others}. Correct it, or list it in "
        "data.missing=[…] if it means missing, or name the column in data.categorical=[…] or "
        "data.ignore=[…]."
    )


def _fits(text: pa.Array, mark: str) -> Mask:
    """Return which strings are numbers with this mark, avoiding the slow full grammar if it can."""
    other = "," if mark == "." else "."
    if (plain := matches(text, _PLAIN[mark])).all():
        return plain
    if matches(text, _PLAIN[other]).all():
        return matches(text, rf"-?(?:\d+|[1-9]\d{{0,2}}[{other}]\d{{3}}{_EXPONENT}?)")
    return matches(text, _GRAMMAR[mark])


def _check_currency(cells: Cells) -> None:
    found = (to_mask(pc.match_substring_regex(cells.text, each)) for each in _CURRENCIES)
    shown = [cells.quote(chosen) for chosen in found if chosen.any()]
    if len(shown) > 1:
        raise CardcpError(
            f"{shown[0]}, but {shown[1]}. Convert them to one currency, or name the column in "
            "data.ignore=[…]."
        )


def _parse(cells: Cells, mark: str) -> Floats:
    text = cells.text
    if matches(text, _PLAIN[mark]).all():
        return _floats(text, mark)
    for word, digit in ("true", "1"), ("false", "0"):
        text = pc.replace_substring_regex(text, f"(?i)^{word}$", digit)
    _check_grammar(replace(cells, text=text), mark)
    _check_currency(cells)
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    text = pc.replace_substring_regex(text, "[−–]", "-")
    noise = f"{_CURRENCY}|{_GAP}|['’{',' if mark == '.' else '.'}]"
    text = pc.replace_substring(pc.replace_substring_regex(text, noise, ""), "%", "e-2")
    try:
        return _floats(text, mark)
    except pa.ArrowInvalid:
        raise stray_word(cells, matches(text, "[-+]{2}.*"), "a number") from None


def _check_grammar(cells: Cells, mark: str) -> None:
    strays = ~matches(cells.text, _GRAMMAR[mark])
    if not strays.any():
        return
    if matches(cells.text.filter(strays), NUMBER).all():
        used, other = sorted(DECIMALS, key=lambda name: DECIMALS[name] != mark)
        raise CardcpError(
            f"{cells.quote(strays)}, which is not a number with a decimal {used}. "
            f"Correct it, or set data.decimal={other}."
        )
    raise stray_word(cells, strays, "a number")


def _ends_like_thousands(text: pa.Array, mark: str) -> Mask:
    place = pc.find_substring(text, mark).to_numpy()
    return (place >= 0) & (pc.binary_length(text).to_numpy() - place == 4)


def _floats(text: pa.Array, mark: str) -> Floats:
    text = text if mark == "." else pc.replace_substring(text, ",", ".")
    return text.cast(pa.float64()).to_numpy()
