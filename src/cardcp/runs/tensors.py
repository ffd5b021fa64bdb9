"""Tensors on disk, as safetensors, so that loading them runs no code."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cardcp import files

CHECK = "crc32"  # a further tensor, by which damage that keeps the file's length is noticed


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    own = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}
    with files.atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(own | {CHECK: torch.tensor(_checksum(own))}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise files.damaged(path, error) from error
    if int(tensors.pop(CHECK, -1)) != _checksum(tensors):
        raise files.damaged(path, "its checksum is wrong")
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(tensors[name].detach().numpy().tobytes(), total)
    return total
