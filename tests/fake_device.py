"""A device other than the CPU, for machines that have none.

Its tensors are CPU tensors with a mark on their storage. They report `DEVICE`, and pass the mark on
to whatever is computed from them. As on CUDA, it is an error to give them to NumPy, or to mix them
with a CPU generator or with a CPU tensor that has an axis. `meta` would not do: it holds no values,
and training branches on them.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cardcp.training import trainer
from cardcp.training.hardware import Hardware

DEVICE, CPU = torch.device("xpu", 0), torch.device("cpu")
MIXED = "Expected all tensors to be on the same device"
ACROSS = {  # these take tensors from any device, and their result is where the first one is
    *("copy_", "fill_", "expand_as", "view_as", "reshape_as", "new_tensor", "tensor_split"),
    *("__set__", "_has_compatible_shallow_copy_type"),
}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_fake = _is_device(device)
        return generator

    def __init__(self, device="cpu"):
        pass


class FakeDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ == "device":
            return DEVICE if _is_marked(args[0]) else CPU
        if name in ("to", "cpu", "type_as"):
            return _moved(name, *args, **kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        if kwargs.get("device") is not None:
            fake, kwargs["device"] = _is_device(kwargs["device"]), CPU
        elif name in ("tensor", "as_tensor"):
            fake = isinstance(args[0], Tensor) and _is_marked(args[0])
        else:
            fake = _result_is_fake(name, args, tensors)
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_fake", False) != fake:
            raise RuntimeError(f"{MIXED} as the generator, in {name}")
        if fake and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        result = func(*args, **kwargs)
        if name == "as_tensor" and tensors:
            return _on(fake, result)
        for tensor in _tensors([result]) if fake else ():
            tensor.untyped_storage().is_fake = True
        return result


@contextmanager
def fake_device():
    """Give the device to cardcp's jobs, and to any `Trainer(accelerator="cpu")`."""

    def placed(hardware, **keys):
        return placement(hardware, **keys) | {"accelerator": "cpu"}

    placement = trainer.placement
    with (
        patch.object(trainer, "placement", placed),
        patch.object(Hardware, "device", DEVICE),
        patch.object(SingleDeviceStrategy, "root_device", DEVICE),
        patch.object(CPUAccelerator, "setup_device"),
        patch.object(torch, "Generator", Generator),
        FakeDevice(),
    ):
        yield


def _result_is_fake(name, args, tensors):
    marks = [_is_marked(tensor) for tensor in tensors]
    if not any(marks) or name in ACROSS:
        return bool(marks) and marks[0]
    if name in ("__getitem__", "__setitem__"):  # a CPU index suits any tensor
        indices = [index for index in _tensors([args[1]]) if index.ndim]
        mixed = not marks[0] and any(map(_is_marked, indices))
        values = [value for value in _tensors(args[2:]) if value.ndim] if indices else []
        mixed, fake = mixed or any(_is_marked(value) != marks[0] for value in values), marks[0]
    else:
        in_place = name.endswith("_") and not name.endswith("__")
        mixed = any(tensor.ndim and not mark for tensor, mark in zip(tensors, marks, strict=True))
        mixed, fake = mixed or (in_place and not marks[0]), True
    if mixed:
        raise RuntimeError(f"{MIXED}, but found {DEVICE} and cpu, in {name}")
    return fake


def _moved(name, tensor, *args, copy=False, **kwargs):
    if name == "cpu":
        return _on(False, tensor)
    if args and isinstance(args[0], Tensor):
        return _on(_is_marked(args[0]), tensor, args[0].dtype)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    return _on(_is_marked(tensor) if device is None else _is_device(device), tensor, dtype, copy)


def _on(fake, tensor, dtype=None, copy=False):
    result = tensor.to(dtype or tensor.dtype, copy=copy or fake != _is_marked(tensor))
    result.untyped_storage().is_fake = fake
    return result


def _is_device(device):
    return torch.device(device).type == DEVICE.type


def _is_marked(tensor):
    return getattr(tensor.untyped_storage(), "is_fake", False)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
