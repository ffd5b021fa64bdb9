"""Images of more than 8 bits are read on one scale, fixed at fit, with all their precision."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from cardcp.data.images import scan
from cardcp.data.images.folder import Folder
from cardcp.data.images.intensity import extremes, fit_ranges
from cardcp.data.images.view import View
from cardcp.errors import CardcpWarning
from cardcp.progress import silent

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def saved(folder, values, ending="tif"):
    for i, each in enumerate(values):
        Image.fromarray(each).save(folder / f"{i}.{ending}")
    return scan.checked(folder, [f"{i}.{ending}" for i in range(len(values))], silent)


def read(images, ranges):
    return images.pixels(View(3, 32, ranges=ranges))[:, 0].numpy() / 255


@pytest.mark.parametrize(
    ("low", "high", "dtype", "ending"),
    [
        (0, 1, np.float32, "tif"),
        (0, 255, np.float32, "tif"),
        (-1, 1, np.float32, "tif"),
        (0, 1e-6, np.float32, "tif"),
        (0, 65535, np.uint16, "png"),
        (0, 65535, ">u2", "tif"),
        (0, 4095, np.uint16, "png"),
        (0, 4095, np.uint16, "pgm"),
        (29000, 31000, np.uint16, "tif"),
        (-1024, 3071, np.int32, "tif"),
    ],
)
def test_bright_and_dim_images_share_a_scale(tmp_path, low, high, dtype, ending):
    values = [(low + (high - low) * RAMP * gain).astype(dtype) for gain in (1, 1, 1, 0.03)]
    images = saved(tmp_path, values, ending)
    assert list(images.ranges().values()) == [pytest.approx([low, high])]
    expected = (np.stack(values).astype(float) - low) / (high - low)
    assert read(images, images.ranges()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("odd", "expected"), [(1.02, 1.02), (1e9, 1.5), (np.nan, 0), (np.inf, 1), (-3.4e38, 0)]
)
def test_one_odd_pixel_changes_no_other(tmp_path, odd, expected):
    values = np.stack([RAMP] * 5).astype(np.float32)
    values[0, 0, 0] = odd
    images = saved(tmp_path, values)
    pixels = read(images, images.ranges())
    assert pixels[0, 0, 0] == pytest.approx(expected)
    assert pixels.reshape(5, -1)[:, 1:] == pytest.approx(values.reshape(5, -1)[:, 1:], abs=1e-6)


def test_each_pixel_type_has_its_range(tmp_path):
    kinds = [(255, np.uint8), (4095, np.uint16), (1, np.float32)]
    images = saved(tmp_path, [(RAMP * white).astype(dtype) for white, dtype in kinds])
    assert read(images, images.ranges()) == pytest.approx(np.stack([RAMP] * 3), abs=1 / 255)


def write_png(path, values):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def write_tiff(path, values, deflate=False):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: 32, 257: 32, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: 32, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)


@pytest.mark.parametrize("write", [write_png, write_tiff, lambda *a: write_tiff(*a, deflate=True)])
def test_twelve_bit_colour_keeps_every_bit(tmp_path, write):
    values = (4095 * np.dstack([RAMP, RAMP.T, 1 - RAMP])).astype(np.uint16)
    write(tmp_path / "image", values)
    images = scan.checked(tmp_path, ["image"], silent)
    pixels = images.pixels(View(3, 32, ranges=images.ranges()))[0].permute(1, 2, 0)
    assert pixels.numpy() * 4095 / 255 == pytest.approx(values, abs=0.01)
    assert np.array_equal(images.pixels(View(3, 32))[0].permute(1, 2, 0), values >> 8)
    grey = images.pixels(View(1, 32, ranges=images.ranges()))[0, 0]
    assert grey.numpy() == pytest.approx(values @ [0.299, 0.587, 0.114] * 255 / 4095, abs=1e-3)


@pytest.mark.parametrize(
    ("ranges", "white", "dtype", "said"),
    [
        ({"float": [0, 1]}, 255, np.float32, "far outside"),
        ({"integer": [0, 4095]}, 65535, np.uint16, "far outside"),
        ({"float": [0, 255]}, 1, np.float32, "under a tenth"),
        ({"integer": [0, 65535]}, 4095, np.uint16, "under a tenth"),
        ({"8-bit": [0, 255]}, 65535, np.uint16, "integer pixels, unlike"),
        ({"float": [0, 1]}, 255, np.uint8, "8-bit pixels, unlike"),
    ],
)
def test_later_images_on_another_scale_are_named(tmp_path, ranges, white, dtype, said):
    images = saved(tmp_path, [(RAMP * white).astype(dtype)])
    with pytest.warns(CardcpWarning, match=rf"1 of 1 images, such as 0\.tif .*{said}"):
        images.check(ranges)


def test_one_faint_image_among_others_is_named(tmp_path):
    images = saved(tmp_path, [(RAMP * white).astype(np.float32) for white in (255, 1, 200)])
    with pytest.warns(CardcpWarning, match=r"1 of 3 images, such as 1\.tif"):
        images.check({"float": [0, 255]})


@pytest.mark.parametrize(("top", "white"), [(1, 1), (1.02, 255), (255, 255), (300, 65535)])
def test_a_format_1_model_reads_as_it_did(tmp_path, top, white):
    values = (RAMP * top).astype(np.float32)
    pixels = saved(tmp_path, [values]).pixels(View(3, 32))
    assert np.array_equal(pixels[0, 0], (values * (255 / white)).round())


def test_held_out_images_do_not_set_the_range(tmp_path):
    for part, white in [("train", 1), ("test", 9)]:
        for name in "ab":
            (folder := tmp_path / part / name).mkdir(parents=True)
            saved(folder, [(RAMP * white).astype(np.float32)] * 10)
    data = Folder(path=str(tmp_path), test=None, calibration=None)
    data.setup()
    assert json.loads(json.dumps(data.preprocessing.source))["ranges"] == {"float": [0, 1]}


@given(arrays(np.float32, (3, 4, 4, 1), elements=st.floats(width=32)))
def test_any_floats_give_finite_pixels(values):
    view = View(3, 8, ranges={"float": [0, 1]} | fit_ranges(np.array([*map(extremes, values)])))
    assert all(torch.isfinite(view.of(each)).all() for each in values)
