"""`data.discrete` and `data.bounds`: what the user says that a target can be."""

from dataclasses import replace
from numbers import Real
from typing import Any

from cardcp.data.base import Data
from cardcp.data.bundled import Bundled
from cardcp.data.logits import Logits
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.published import Published
from cardcp.data.target_columns import fit_targets
from cardcp.errors import CardcpError, UnsuitableError


def is_discrete(data: Data, declared: Any) -> bool:
    """Return whether to predict whole numbers. Published data and paper models must declare it."""
    checked_discrete(declared)
    known, y = data.preprocessing, data.train_rows.y
    possible = known.target.continuous and known.outputs == 1 and not isinstance(data, Logits)
    whole = possible and bool((y == y.round()).all())
    if declared is True and not whole:
        raise CardcpError(
            "data.discrete=true needs a model that trains on one target of whole numbers. Round "
            "the target, or leave out data.discrete."
        )
    if isinstance(declared, bool):
        return declared
    return whole and data.scaling == "robust" and not isinstance(data, Published | Bundled)


def with_bounds(data: Data, declared: Any) -> Preprocessing:
    """Return the preprocessing with these bounds on every target, in place of inferred ones."""
    known, pair = data.preprocessing, checked_bounds(declared)
    if not known.target.continuous:
        raise UnsuitableError("data.bounds is for a target of numbers. Leave it out.")
    names, robust = [target.name for target in known.targets], data.scaling == "robust"
    targets, extremes = fit_targets(data.train_rows.y, names, robust, pair)
    return replace(known, targets=targets, extremes=extremes)


def checked_discrete(declared: Any) -> None:
    if declared not in (None, "auto") and not isinstance(declared, bool):
        raise CardcpError(f"data.discrete is {declared!r}. Set it to auto, true or false.")


def checked_bounds(declared: Any) -> list[Any]:
    pair = list(declared) if isinstance(declared, list | tuple) else []
    numbers = [end for end in pair if end is not None]
    sound = all(isinstance(end, Real) and end == end for end in numbers)
    if len(pair) != 2 or not sound or (len(numbers) == 2 and pair[0] >= pair[1]):
        raise CardcpError(
            f"data.bounds is {declared!r}. Set it to [low,high], such as [0,100] or [0,null]."
        )
    return pair
