"""Decoding an image file, turned upright. Pixels of more than 8 bits keep their stored values."""

import struct
import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

ENDINGS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
ENDINGS |= {".ppm", ".pgm", ".avif"}
UNREADABLE = {".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".psd", ".svg", ".jxl"}
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MOST_PIXELS = 120_000_000
FAULTS = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)
# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
SWAPPED = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
SWAPPED["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"

Decoded = Image.Image | NDArray[Any]
"""An 8-bit RGB image, or an array of values of more than 8 bits, shape (H, W, 1 or 3)."""


def decode(file: IO[bytes], least: int) -> tuple[Decoded, int]:
    """Return the image, and the length of its shorter side in the file.

    A JPEG may come back smaller, which is much quicker, but with no side under `least`.
    """
    image = _open(file)
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width:,} × {height:,} pixels, and the limit is {MOST_PIXELS:,}")
    image.draft(None, (least, least))
    return _pixels(image, file), min(width, height)


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    Image.init()
    return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])


def _pixels(stored: ImageFile.ImageFile, file: IO[bytes]) -> Decoded:
    low_byte_tiles = _low_byte_tiles(stored)
    image = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif low_byte_tiles:
        again = _open(file)
        again.tile = low_byte_tiles
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(again))
    return image.convert("RGB")


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Return how to decode the low bytes of 16-bit colour, or nothing for any other image."""
    tiles = []
    for tile in image.tile:
        mode, *rest = tile[3] if isinstance(tile[3], tuple) else [tile[3]]
        if mode not in SWAPPED:
            return []
        tiles.append(tile._replace(args=(SWAPPED[mode], *rest)))
    return tiles
