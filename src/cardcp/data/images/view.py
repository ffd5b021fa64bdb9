"""Cutting an image to the square that a network reads, with or without the usual augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SMALL = 64  # up to this side, images are shifted. Larger ones are photographs, and are cropped
SMALLEST_CROP = 0.25  # as a share of the area
RANDOM_NUMBERS = 5  # that augment one image


@dataclass(frozen=True)
class View:
    """The centre of an image, as `channels` × `size` × `size` bytes.

    Attributes:
        crop: The share of the shorter side that is kept.
        interpolation: One of Pillow's filters.
    """

    channels: int
    size: int
    crop: float = 1.0
    interpolation: str = "bilinear"

    def of(self, image: Image.Image, u: Sequence[float] | None = None) -> Tensor:
        """Given uniform numbers `u`, cut a box of random area and shape in place of the centre."""
        width, height = image.size
        w = h = self.crop * min(width, height)
        across = down = 0.5
        if u is not None:
            area = (SMALLEST_CROP + (1 - SMALLEST_CROP) * u[2]) * width * height
            ratio, (across, down) = (4 / 3) ** (2 * u[3] - 1), u[:2]
            w, h = min(width, math.sqrt(area * ratio)), min(height, math.sqrt(area / ratio))
        left, top = across * (width - w), down * (height - h)
        box = left, top, min(left + w, width), min(top + h, height)
        square = image.resize((self.size,) * 2, Image.Resampling[self.interpolation.upper()], box)
        pixels = np.array(square.convert("L" if self.channels == 1 else "RGB"))
        return torch.from_numpy(pixels).view(self.size, self.size, -1).permute(2, 0, 1)


def shifted(pixels: Tensor, u: Tensor) -> Tensor:
    """Move each image of (n, C, S, S) by up to a sixteenth of its side, repeating its edge."""
    size = pixels.shape[-1]
    reach = max(1, size // 16)
    offsets = (u[:, :2, None] * (2 * reach + 1)).long() - reach
    rows, columns = (torch.arange(size) + offsets).clamp(0, size - 1).unbind(1)
    each = torch.arange(len(pixels))[:, None, None]
    return pixels[each, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def flipped(pixels: Tensor, u: Tensor) -> Tensor:
    """Mirror half of the images."""
    return pixels.flip(-1).where(u[:, 4, None, None, None] < 0.5, pixels)
