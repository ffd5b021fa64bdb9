"""Reading a batch of images as pixels, with the usual augmentation in training.

torchvision's transforms draw from the global generator, one image at a time. These work on a whole
batch, and depend on the seed, the epoch and the row alone, so workers and ranks change nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cardcp.data.images.collections import Images
from cardcp.data.images.view import SMALL, View
from cardcp.randomness import RowRandom

RANDOM_NUMBERS = 5  # for each image: two for the position, then the area, the shape and the flip


def read_pixels(
    view: View, augment: Sequence[str], images: Images, rows: Tensor, seed: int | None
) -> Tensor:
    """Return shape (n, C, S, S). Without a seed, nothing is augmented."""
    if seed is None:
        return images[rows].pixels(view)
    moves, small = "move" in augment, view.size <= SMALL
    u = RowRandom(rows + seed, "augment").uniform(RANDOM_NUMBERS)
    pixels = images[rows].pixels(view, u if moves and not small else None)
    if moves and small:
        pixels = _shifted(pixels, u)
    if "flip" in augment:
        pixels = pixels.flip(-1).where(u[:, 4, None, None, None] < 0.5, pixels)
    return pixels


def _shifted(pixels: Tensor, u: Tensor) -> Tensor:
    """Move each image of (n, C, S, S) by up to a sixteenth of its side, repeating its edge."""
    size = pixels.shape[-1]
    reach = max(1, size // 16)
    offsets = (u[:, :2, None] * (2 * reach + 1)).long() - reach
    rows, columns = (torch.arange(size) + offsets).clamp(0, size - 1).unbind(1)
    each = torch.arange(len(pixels))[:, None, None]
    return pixels[each, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
