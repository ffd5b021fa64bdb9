"""Which stored values are black and white: one range for each pixel type, fixed at fit.

A value v becomes 255 (v - low) / (high - low), so an image's reading depends on no other image,
nor on its own extremes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cardcp.data.images.decoding import Decoded
from cardcp.errors import warn

NOMINAL = {"8-bit": (0, 255), "integer": (0, 65535), "float": (0, 1)}
TYPES = list(NOMINAL)
USUAL_WHITES = (1, 255, 4095, 65535)
HEADROOM = 0.5  # values are clipped this share of the range's width beyond either end
NO_DATA = 1e38  # rasters mark missing pixels with the largest floats

Ranges = Mapping[str, Sequence[float]]
"""Black and white, for each of the `TYPES` that the training images had."""


def extremes(image: Decoded) -> tuple[int, float, float]:
    """Return an image's index in `TYPES`, and its least and greatest value (NaN if none)."""
    if not isinstance(image, np.ndarray):
        return 0, *NOMINAL["8-bit"]
    known = image[_known(image)]
    low, high = (known.min(), known.max()) if known.size else (np.nan, np.nan)
    return TYPES.index(_type(image)), low, high


def fit_ranges(rows: NDArray[np.float64]) -> dict[str, list[float]]:
    """Return black and white for each pixel type, from the images' `extremes`, shape (n, 3).

    The most extreme 1% of images are ignored. A range near a usual one, such as 0 to 4,095, is
    replaced by it.
    """
    ranges = {}
    for index, name in enumerate(TYPES):
        _, lows, highs = rows[(rows[:, 0] == index) & ~np.isnan(rows[:, 1])].T
        if not len(lows):
            continue
        robust = np.quantile(lows, 0.01, method="higher"), np.quantile(highs, 0.99, method="lower")
        spans = robust, (lows.min(), highs.max()), NOMINAL[name]
        low, high = next(span for span in spans if span[0] < span[1])
        usual = (w for w in USUAL_WHITES if -0.05 * w <= low <= high - w / 4 and high <= 1.05 * w)
        white = next(usual, None)  # pretrained weights expect the image that a viewer would show
        ranges[name] = [float(end) for end in ((0, white) if white else (low, high))]
    return ranges


def scaled(values: NDArray[Any], ranges: Ranges) -> NDArray[np.float32]:
    """Return floats on which black is 0 and white 255. Missing values are black."""
    low, high = ranges.get(_type(values), NOMINAL[_type(values)])
    values = np.where(_known(values), values.astype(float), np.where(values == np.inf, high, low))
    shares = ((values - low) / (high - low)).clip(-HEADROOM, 1 + HEADROOM)
    return (255 * shares).astype(np.float32)


def scaled_per_image(values: NDArray[Any]) -> NDArray[Any]:
    """Scale to 0 to 255, for models stored without ranges. Each image's maximum sets its white."""
    if values.shape[2] == 3:
        return values >> 8
    floats = np.nan_to_num(values.astype(np.float32))
    top, is_float = floats.max(), values.dtype.kind == "f"
    white = 65535 if values.itemsize == 2 or top > 255 else 1 if is_float and top <= 1 else 255
    return (floats * (255 / white)).round().clip(0, 255)


def check_ranges(ranges: Ranges, rows: NDArray[np.float64], names: NDArray[Any]) -> None:
    """Warn of images that seem to be on another scale. `rows` holds their `extremes`."""
    for index, name in enumerate(TYPES):
        if not (own := (rows[:, 0] == index) & ~np.isnan(rows[:, 1])).any():
            continue
        low, high = ranges.get(name, NOMINAL[name])
        lows, highs = (rows[own, 1:].T - low) / (high - low)
        scale = f"the range of the model's {name} images, {low:g} to {high:g}"
        if name not in ranges:
            fault = f"have {name} pixels, unlike the model's, and are read from {low} to {high}"
        elif (outside := (lows < -HEADROOM) | (highs > 1 + HEADROOM)).any():
            own[own], fault = outside, f"reach far outside {scale}, and are clipped"
        elif 0 < highs.max() - lows.min() < 0.1:
            fault = f"use under a tenth of {scale}"
        elif (faint := (highs > lows) & (highs - lows < 0.01)).any():
            own[own], fault = faint, f"use under a hundredth of {scale}"
        else:
            continue
        first = own.argmax()
        warn(
            f"{own.sum():,} of {len(rows):,} images, such as {names[first]} (values from "
            f"{rows[first, 1]:g} to {rows[first, 2]:g}), {fault}. If they are on another scale "
            "than the training images, convert them."
        )


def _type(values: NDArray[Any]) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def _known(values: NDArray[Any]) -> NDArray[np.bool_]:
    return (values > -NO_DATA) & (values < NO_DATA)
