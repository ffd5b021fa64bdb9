"""Buffers whose size is known only after fitting, such as the rows that a kernel method keeps."""

from typing import Any

from torch import Tensor, nn


def take_saved_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Resize the buffers to their saved shapes. A hook for `register_load_state_dict_pre_hook`."""
    for name, value in list(module.named_buffers(recurse=False)):
        setattr(module, name, value.new_empty(state.get(prefix + name, value).shape))
