"""What prediction needs so that `export` can trace it into a graph.

A graph has no branch on the values of its rows, and no loop over their number. So the code on the
way to a prediction takes its shortcuts and its chunks only when it is not being traced, and asks
for `x.shape[0]`, since `len(x)` would fix the number of rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

is_traced = torch.compiler.is_compiling


def may_have(mask: Tensor) -> bool:
    """Return whether any entry is true. While tracing, always return True."""
    return is_traced() or bool(mask.any())


def if_any(mask: Tensor, changed: Sequence[Tensor], plain: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return `changed`, which must equal `plain` in the rows where `mask` has no true entry.

    While tracing, choose by `mask.any()`, so that the graph can skip computing `changed`.
    """
    if not is_traced():
        return changed
    flag = mask.any()
    return [a if a is b else a.where(flag, b) for a, b in zip(changed, plain, strict=True)]


def chunks(x: Tensor, size: int, dim: int = 0) -> Sequence[Tensor]:
    """Split the rows, to bound memory or to stay in cache. A graph takes them whole."""
    return (x,) if is_traced() or x.shape[dim] <= size else x.split(max(1, size), dim)


def together(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim)


def precise(x: Tensor) -> Tensor:
    """Move to the CPU and to float64. While tracing, keep float32, which is faster."""
    return x if is_traced() else x.detach().cpu().double()
