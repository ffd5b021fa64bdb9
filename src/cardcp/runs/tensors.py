"""Tensors on disk, as safetensors, so that loading them runs no code."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from cardcp import files


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    own = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    with files.atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(own))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise files.damaged(path, error) from error
