"""Many images, held in memory or left in their files until their pixels are needed."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cardcp.data.images.decoding import FAULTS, Decoded, decode
from cardcp.data.images.intensity import NOMINAL, Ranges, check_ranges, fit_ranges
from cardcp.data.images.view import View
from cardcp.errors import CardcpError, warn


class Images(ABC):
    """A sequence of images. Indexing it with row numbers or a slice gives a subset.

    Attributes:
        keys: A hash of each image's content, shape (n,).
    """

    keys: Tensor

    def __len__(self) -> int:
        return len(self.keys)

    @abstractmethod
    def __getitem__(self, rows: Any) -> Self: ...

    @abstractmethod
    def open(self, row: int, least: int) -> Decoded:
        """Return one image. It may be decoded at a smaller size, but with no side under `least`."""

    def ranges(self) -> Ranges:
        """Return the values of black and white for each pixel type that these images have."""
        return {"8-bit": list(NOMINAL["8-bit"])}

    def check(self, ranges: Ranges) -> None:  # noqa: B027
        """Warn of images whose values do not fit the `ranges` that a model trained on."""

    def pixels(self, view: View, u: Tensor | None = None) -> Tensor:
        """Return shape (n, C, S, S). Uniform numbers `u`, a row for each image, choose crops."""
        numbers = [None] * len(self) if u is None else u.tolist()
        return torch.stack(
            [view.of(self.open(row, 2 * view.size), each) for row, each in enumerate(numbers)]
        )


@dataclass(frozen=True)
class ImageArray(Images):
    """Square images of one size: bytes of shape (n, C, S, S)."""

    array: Tensor
    keys: Tensor

    @classmethod
    def of(cls, array: NDArray[np.uint8]) -> Self:
        keys = [content_key(image.tobytes()) for image in array]
        return cls(torch.tensor(array), torch.tensor(keys, dtype=torch.int64))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.array[rows], self.keys[rows])

    def open(self, row: int, least: int) -> Decoded:
        return Image.fromarray(self.array[row].expand(3, -1, -1).permute(1, 2, 0).numpy())

    def pixels(self, view: View, u: Tensor | None = None) -> Tensor:
        as_stored = self.array.shape[1:3] == (view.channels, view.size) and view.crop == 1
        return self.array.to(view.dtype) if as_stored and u is None else super().pixels(view, u)


@dataclass(frozen=True)
class ImageFiles(Images):
    """Files under a folder.

    Attributes:
        names: The files' paths, relative to the folder or absolute.
        sides: The length of each one's shorter side.
        extremes: Each one's pixel type, and its least and greatest value, shape (n, 3).
    """

    folder: Path
    names: NDArray[Any]
    keys: Tensor
    sides: Tensor
    extremes: NDArray[np.float64]

    def __getitem__(self, rows: Any) -> Self:
        places = rows.numpy() if isinstance(rows, Tensor) else rows
        names, extremes = self.names[places], self.extremes[places]
        return type(self)(self.folder, names, self.keys[rows], self.sides[rows], extremes)

    def ranges(self) -> Ranges:
        return fit_ranges(self.extremes)

    def check(self, ranges: Ranges) -> None:
        check_ranges(ranges, self.extremes, self.names)

    def open(self, row: int, least: int) -> Decoded:
        path = self.folder / self.names[row]
        try:
            with path.open("rb") as file:
                return decode(file, least)[0]
        except FAULTS as error:
            raise CardcpError(
                f"{path} can no longer be read ({error}). Restore it, and run the command again."
            ) from error


class Pixels(NamedTuple):
    """Images that have been cut to a network's `View` already: shape (n, C, S, S)."""

    values: Tensor


def content_key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def is_images(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[2] == x.shape[3] >= 8


def pixel_scale(x: Tensor) -> list[list[float]]:
    """Return the values of black, and those of white, in each channel of images (n, C, S, S)."""
    low, high = x.amin((0, 2, 3)).double(), x.amax((0, 2, 3)).double()
    if low.min() >= 0 and high.max() <= 255:
        return [[0.0] * len(low), [1.0 if high.max() <= 1 else 255.0] * len(low)]
    warn(
        "These images seem normalised. Each channel's least value is taken as black, "
        "and its greatest as white."
    )
    return [low.tolist(), high.maximum(low + 1e-9).tolist()]


def tensor_pixels(x: Any, scale: list[list[float]] | None, view: View) -> Tensor:
    """Return a user's images as a network reads them. Without a `scale`, white is 255."""
    if not isinstance(x, Tensor) or not is_images(x):
        raise CardcpError("This model reads images. Give x the shape (rows, 1 or 3, side, side).")
    return ImageArray(as_bytes(x, scale), torch.zeros(len(x), dtype=torch.long)).pixels(view)


def as_bytes(x: Tensor, scale: list[list[float]] | None) -> Tensor:
    black, white = torch.tensor(scale or [[0.0], [255.0]])[..., None, None]
    return (255 * (x.cpu() - black) / (white - black)).round().clamp(0, 255).byte()
