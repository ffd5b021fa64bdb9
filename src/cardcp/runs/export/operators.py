"""Replacements for torch functions that ONNX Runtime lacks, lacks for a dtype, or runs slowly."""

import math
from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

FAN = 80  # the most values that a search compares at each level
# Giles (2010), "Approximating the erfinv function": for w = -log(1 - x²) below 5, and above.
CENTRE = [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087]
CENTRE += [-0.00125372503, -0.00417768164, 0.246640727, 1.50140941]
TAIL = [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773]
TAIL += [-0.0076224613, 0.00943887047, 1.00167406, 2.83297682]

REPLACED: dict[str, Callable[..., Any]] = {}
"""By the name of a function or a method. One that returns NotImplemented leaves it to torch."""


def _polynomial(coefficients: list[Any], x: Tensor) -> Tensor:
    return reduce(lambda found, coefficient: found * x + coefficient, coefficients)


def _is_unit_axis(x: Tensor, dims: tuple[Any, ...]) -> bool:
    """Return whether `dims` is one axis, whose length is always 1."""
    size = x.shape[dims[0]] if len(dims) == 1 and isinstance(dims[0], int) else None
    return isinstance(size, int) and size == 1


def _replaces(function: Callable[..., Any]) -> Callable[..., Any]:
    REPLACED[function.__name__.removeprefix("_")] = function
    return function


@_replaces
def _erf(x: Tensor) -> Tensor:
    return torch.erf(x.float()).to(x.dtype)


@_replaces
def _erfc(x: Tensor) -> Tensor:
    return 1 - _erf(x)


@_replaces
def _erfinv(x: Tensor) -> Tensor:
    w = -((1 - x) * (1 + x)).log().float()
    tail = _polynomial(TAIL, w.clamp(max=20).sqrt() - 3)
    return _polynomial(CENTRE, w - 2.5).where(w < 5, tail) * x


@_replaces
def _asinh(x: Tensor) -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    size = x.abs().clamp(max=1e150)
    return x.sign() * (size + (size * size + 1).sqrt()).log()


@_replaces
def _sinh(x: Tensor) -> Tensor:
    return ((grown := x.double().exp()) - 1 / grown).to(x.dtype) / 2


@_replaces
def _square(x: Tensor) -> Tensor:
    return x * x


@_replaces
def _rdiv(x: Tensor, number: Any) -> Any:
    return torch.as_tensor(number, dtype=x.dtype) / x if x.is_floating_point() else NotImplemented


@_replaces
def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.select(dim, place) for place in range(x.shape[dim]))


@_replaces
def _isfinite(x: Tensor) -> Any:
    return x.abs() < math.inf if x.is_floating_point() else NotImplemented


@_replaces
def _isinf(x: Tensor) -> Any:
    return x.abs() == math.inf if x.is_floating_point() else NotImplemented


@_replaces
def _all(x: Tensor, *dim: int, **keys: Any) -> Any:
    return x.select(dim[0], 0) if _is_unit_axis(x, dim) and not keys else NotImplemented


@_replaces
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index]


@_replaces
def _getitem(x: Tensor, index: Any) -> Any:
    """Gather is several times as fast as GatherND, and GatherElements is faster again."""
    if not isinstance(index, Tensor) or index.dtype != torch.int64 or not index.ndim:
        return NotImplemented
    if all(isinstance(size, int) and size == 1 for size in x.shape[1:]):
        return x.flatten().gather(0, index.flatten()).view(*index.shape, *x.shape[1:])
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])


@_replaces
def _nan_to_num(x: Tensor, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if posinf is not None or neginf is not None:
        return NotImplemented
    largest = torch.finfo(x.dtype).max
    return x.clamp(-largest, largest).masked_fill(x.isnan(), nan)


@_replaces
def _nanmean(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    gaps = x.isnan()
    return x.masked_fill(gaps, 0).sum(dim, keepdim) / (~gaps).to(x.dtype).sum(dim, keepdim)


@_replaces
def _cummax(x: Tensor, dim: int) -> Any:
    """Take the running maximum in log₂(length) steps, each with twice the offset of the last."""
    x = x.movedim(dim, -1)
    for power in range(math.ceil(math.log2(x.shape[-1]))):
        x = torch.cat([x[..., : 2**power], x[..., 2**power :].maximum(x[..., : -(2**power)])], -1)
    return SimpleNamespace(values=x.movedim(-1, dim))


@_replaces
def _median(x: Tensor, dim: int) -> Any:
    return SimpleNamespace(values=x.sort(dim).values.select(dim, (x.shape[dim] - 1) // 2))


@_replaces
def _argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """ONNX's sorting is always stable."""
    return x.sort(dim, descending).indices


@_replaces
def _searchsorted(rising: Tensor, values: Tensor) -> Tensor:
    """Search one constant sequence as a tree, with at most `FAN` comparisons at each level."""
    depth = max(1, math.ceil(math.log(len(rising) + 1, FAN)))
    fan = math.ceil((len(rising) + 2) ** (1 / depth))
    rising = pad(rising, (0, fan**depth - len(rising)), value=math.inf)
    places: Any = 0
    for level in reversed(range(depth)):
        pivots = rising[fan**level - 1 :: fan**level].reshape(-1, fan)[:, :-1].contiguous()
        places = places * fan + (pivots[places] < values[..., None]).sum(-1)
    return places


@_replaces
def _embedding(ids: Tensor, weight: Tensor, *_: Any, max_norm: Any = None, **__: Any) -> Any:
    """An id that Python refuses gives NaN, where Gather would wrap round or fail the batch."""
    if max_norm is not None:
        return NotImplemented
    known = ids.clamp(0, len(weight) - 1)
    return weight[known.long()].masked_fill((known != ids)[..., None], math.nan)


@_replaces
def _embedding_bag(bags: Tensor, weight: Tensor, *_: Any, mode: str = "mean", **keys: Any) -> Any:
    is_plain = mode == "sum" and bags.ndim == 2 and keys.get("per_sample_weights") is None
    return weight[bags].sum(1) if is_plain and keys.get("padding_idx") is None else NotImplemented


@_replaces
def _view(x: Tensor, *shape: Any) -> Any:
    """For `view(torch.int32)`, compute a float32's bits from its value, which must not be NaN."""
    if shape != (torch.int32,) or x.dtype != torch.float32:
        return NotImplemented
    size = x.double().abs().clamp(max=2.0**128)  # the pattern of infinity continues the others'
    power = (size.clamp(min=2.0**-126).log() / math.log(2) + (126 + 1e-9)).long()
    units = 2.0 ** (149 - torch.arange(255, dtype=torch.float64))
    return (power * 2**23 + (size * units[power]).long() - (x < 0) * 2**31).int()


@_replaces
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, **keys: Any) -> Any:
    """ONNX Runtime's ReduceSum rounds large whole numbers, where a hash needs them to wrap."""
    if x.is_floating_point() and _is_unit_axis(x, (dim,)) and not keys:
        return x.clone() if keepdim else x.select(dim, 0).clone()
    if x.dtype != torch.int64 or (x.ndim, dim, keepdim) != (2, 1, False) or keys:
        return NotImplemented
    return (x @ torch.ones(x.shape[1], 1, dtype=x.dtype))[:, 0]
