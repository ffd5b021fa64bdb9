"""The mode in which prediction is traced."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

TAKE_NUMBERS = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne", "where"}
TAKE_NUMBERS |= {"clamp", "masked_fill"}


class Folding(TorchFunctionMode):
    """Computes at once whatever does not depend on the rows, so that code may branch on it.

    The model's tensors are no part of the traced module, and so keep their values. Those that meet
    a row become the graph's constants.

    Args:
        replaced: By their names, the functions that stand in for torch's.
    """

    def __init__(self, replaced: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.replaced = replaced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs := kwargs or {}))
        leaves += [end for s in leaves if isinstance(s, slice) for end in (s.start, s.stop)]
        if not any(isinstance(each, FakeTensor | torch.SymInt) for each in leaves):
            return _at_once(func, *args, **kwargs)
        name = func.__name__.strip("_")
        if name in TAKE_NUMBERS and any(getattr(e, "dtype", 0) == torch.float64 for e in leaves):
            args, kwargs = _in_double((args, kwargs), also_whole=name == "clamp")
        if own := self.replaced.get(name):
            with Folding({k: v for k, v in self.replaced.items() if k != name}):
                if (found := own(*args, **kwargs)) is not NotImplemented:
                    return args[0].copy_(found) if func.__name__ == f"{name}_" else found
        if name == "getitem" and not isinstance(args[0], FakeTensor):
            args = (args[0].clone(), args[1])  # a constant is traced only after an operation
        return func(*args, **kwargs)


def _at_once(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return func(*args, **kwargs)


def _in_double(arguments: Any, also_whole: bool) -> Any:
    """The exporter would round Python's numbers to single precision."""

    def tensor(number: float) -> Any:
        is_wanted = also_whole or isinstance(number, float) or abs(number) > 2**24
        return _at_once(torch.tensor, number, dtype=torch.float64) if is_wanted else number

    return tree_map_only((float, int), tensor, arguments)
