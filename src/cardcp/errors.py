"""The errors and warnings that users see, and checks of their settings."""

import difflib
import math
import warnings
from collections.abc import Iterable
from typing import Any


class CardcpError(ValueError):
    """Bad input. The message names the cause and the remedy, and needs no traceback."""


class DivergenceError(CardcpError):
    """Training produced a loss that is not finite."""


class UnsuitableError(CardcpError):
    """Choices that make no sense together. A sweep skips the combination."""


class CardcpWarning(UserWarning):
    """The result is valid, but probably not what was hoped for."""


def warn(message: str) -> None:
    warnings.warn(message, CardcpWarning, stacklevel=3)


def check_count(key: str, value: Any, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise CardcpError(f"{key} is {value!r}. Set it to a whole number, {least} or more.")
    return value


def check_number(key: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """Return `value` if it lies between 0 (allowed if `zero`) and `below` (never allowed)."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (0 < value < below or (zero and value == 0)):
        lower = "of 0 or more" if zero else "above 0"
        upper = f" and below {below:g}" if below < math.inf else ""
        raise CardcpError(f"{key} is {value!r}. Set it to a number {lower}{upper}.")
    return float(value)


def check_choice(key: str, value: Any, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise CardcpError(f"{key} cannot be {value!r}. {suggestion(str(value), choices)}")
    return value


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Return the remedy for a mistyped name: the nearest choice, if any is near, then all."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(choices)}."
