"""`data.discrete`: whether a target is modelled as a whole number."""

from typing import Any

from cardcp.data.base import Data
from cardcp.data.bundled import Bundled
from cardcp.data.logits import Logits
from cardcp.data.published import Published
from cardcp.errors import CardcpError


def is_discrete(data: Data, declared: Any) -> bool:
    """Unless it is declared, published data and the papers' models stay continuous."""
    if declared not in (None, "auto") and not isinstance(declared, bool):
        raise CardcpError(f"data.discrete is {declared!r}. Set it to auto, true or false.")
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
