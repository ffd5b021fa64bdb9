"""Cutting an image to the square that a network reads, with or without a random crop.

timm's and torchvision's transforms read neither 16-bit colour nor a fixed intensity range, and
they round a resized image differently, which would change what stored models answer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from cardcp.data.images.decoding import Decoded
from cardcp.data.images.intensity import Ranges, scaled, scaled_per_image

SMALL = 64  # pixels. Training shifts images up to this side, and crops larger ones at random
SMALLEST_CROP = 0.25  # as a share of the area
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class View:
    """The centre of an image, as `channels` × `size` × `size` values, black at 0 and white at 255.

    Attributes:
        crop: The share of the side that is kept.
        interpolation: One of Pillow's filters.
        crop_mode: As in timm. The side is the shorter one for `center`, each one for `squash`, and
            the longer one for `border`, which pads with the colour `fill`.
        ranges: Black and white in the training images. None scales each image by its own maximum.
    """

    channels: int
    size: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    fill: Sequence[int] = (0,)
    ranges: Ranges | None = None

    @property
    def dtype(self) -> torch.dtype:
        """uint8, or float32 if some training images had more than 8 bits."""
        return torch.float32 if set(self.ranges or ()) - {"8-bit"} else torch.uint8

    def of(self, image: Decoded, u: Sequence[float] | None = None) -> Tensor:
        """Return shape (C, S, S): the centre, or a random box that uniform numbers `u` choose."""
        if isinstance(image, np.ndarray):
            if self.dtype.is_floating_point:
                return self._of_floats(scaled(image, self.ranges or {}), u)
            values = scaled_per_image(image) if self.ranges is None else scaled(image, {})
            values = values.round().clip(0, 255).astype(np.uint8)
            image = Image.fromarray(np.broadcast_to(values, (*values.shape[:2], 3)))
        pixels = np.array(self._cut(image, u).convert("L" if self.channels == 1 else "RGB"))
        return self._padded(np.atleast_3d(pixels))

    def _of_floats(self, values: NDArray[np.float32], u: Sequence[float] | None) -> Tensor:
        planes = [self._cut(Image.fromarray(plane), u) for plane in np.moveaxis(values, 2, 0)]
        pixels = np.dstack([np.asarray(plane) for plane in planes])
        if len(planes) > self.channels:
            pixels = pixels @ np.array(LUMA)[:, None]
        return self._padded(pixels)

    def _cut(self, image: Image.Image, u: Sequence[float] | None) -> Image.Image:
        width, height = image.size
        w = h = self.crop * min(width, height)
        across = down = 0.5
        shape = self.size, self.size
        if u is not None:
            area = (SMALLEST_CROP + (1 - SMALLEST_CROP) * u[2]) * width * height
            ratio, (across, down) = (4 / 3) ** (2 * u[3] - 1), u[:2]
            w, h = min(width, math.sqrt(area * ratio)), min(height, math.sqrt(area / ratio))
        elif self.crop_mode == "squash":
            w, h = self.crop * width, self.crop * height
        elif self.crop_mode == "border":
            side = self.crop * max(width, height)
            w, h = min(width, side), min(height, side)
            shape = max(1, round(self.size * w / side)), max(1, round(self.size * h / side))
        left, top = across * (width - w), down * (height - h)
        box = left, top, min(left + w, width), min(top + h, height)
        return image.resize(shape, Image.Resampling[self.interpolation.upper()], box)

    def _padded(self, pixels: NDArray[Any]) -> Tensor:
        """Put pixels of shape (h, w, 1 or channels) in the middle of the square."""
        (h, w, _), size = pixels.shape, self.size
        square = torch.empty(size, size, self.channels, dtype=self.dtype)
        if (h, w) != (size, size):
            square[:] = torch.tensor(self.fill[: self.channels])
        square[(size - h) // 2 :, (size - w) // 2 :][:h, :w] = torch.from_numpy(pixels)
        return square.permute(2, 0, 1)
