"""From a file to upright 8-bit pixels, as a viewer would show them."""

import struct
from typing import IO

import numpy as np
from PIL import Image, ImageOps

ENDINGS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
ENDINGS |= {".ppm", ".pgm", ".avif"}
UNREADABLE = {".heic", ".heif", ".dcm", ".dng", ".cr2", ".nef", ".arw", ".psd", ".svg", ".jxl"}
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MOST_PIXELS = 120_000_000
FAULTS = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)


def decode(file: IO[bytes], least: int) -> tuple[Image.Image, int]:
    """Return the image in RGB, and the length of its shorter side in the file.

    A JPEG may come back smaller, which is much quicker, but with no side under `least`.
    """
    Image.init()
    image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width:,} × {height:,} pixels, and the limit is {MOST_PIXELS:,}")
    image.draft(None, (least, least))
    return _as_rgb(ImageOps.exif_transpose(image)), min(width, height)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would cut these off at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = values.max()
        sixteen = image.mode.startswith("I;16") or top > 255
        white = 65535 if sixteen else 1 if image.mode == "F" and top <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
