"""Images of more than 8 bits are read on one scale, fixed at fit, with all their precision."""

import functools
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from probe import FROM_SCRATCH, Probe, frozen, seen, watching

from cardcp import CardcpWarning, load

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def write_any(path, values):
    Image.fromarray(values).save(path)


def saved(folder, values, ending="tif", write=write_any):
    """Write the images into two classes in turn, and return their paths."""
    paths = [folder / "ab"[i % 2] / f"{i}.{ending}" for i in range(len(values))]
    for path, each in zip(paths, values, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, each)
    return paths


@pytest.fixture(scope="module")
def fit(call_in, tmp_path_factory):
    """Returns a model whose ranges come from the given images, and their paths."""

    def run(*images):
        folder = tmp_path_factory.mktemp("deep")
        paths, head = saved(folder / "photos", *images), frozen(torch.zeros(2, 3 * 32**2), folder)
        call_in(folder, "calibrate", "data=folder", "data.path=photos", *head, "run=run").ok()
        return load(folder / "run", backbone_class=Probe), paths

    return run


@pytest.fixture(scope="module")
def model_of(fit):
    return functools.cache(lambda white, dtype: fit([(RAMP * white).astype(dtype)] * 4)[0])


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
def test_bright_and_dim_images_share_a_scale(fit, low, high, dtype, ending):
    values = [(low + (high - low) * RAMP * gain).astype(dtype) for gain in (1, 1, 1, 0.03)]
    expected = (np.stack(values).astype(float) - low) / (high - low)
    np.testing.assert_allclose(seen(*fit(values, ending))[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("odd", "expected"), [(1.02, 1.02), (1e9, 1.5), (np.nan, 0), (np.inf, 1), (-3.4e38, 0)]
)
def test_one_odd_pixel_changes_no_other(fit, odd, expected):
    values = np.stack([RAMP] * 5).astype(np.float32)
    values[0, 0, 0] = odd
    pixels = seen(*fit(values))[..., 0]
    values[0, 0, 0] = expected
    np.testing.assert_allclose(pixels, values, atol=1e-6)


def test_each_pixel_type_has_its_range(fit):
    kinds = [(255, np.uint8), (4095, np.uint16), (1, np.float32)] * 2
    pixels = seen(*fit([(RAMP * white).astype(dtype) for white, dtype in kinds]))
    np.testing.assert_allclose(pixels[..., 0], [RAMP] * 6, atol=1 / 255)


def write_png(path, values):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *values.shape[:2], 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def write_tiff(path, values, deflate=False):
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: 32, 257: 32, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: 32, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)


@pytest.mark.parametrize(
    ("ending", "write"),
    [("png", write_png), ("tif", write_tiff), ("tif", functools.partial(write_tiff, deflate=True))],
)
def test_twelve_bit_colour_keeps_every_bit(fit, ending, write):
    values = (4095 * np.dstack([RAMP, RAMP.T, 1 - RAMP])).astype(np.uint16)
    np.testing.assert_allclose(4095 * seen(*fit([values] * 4, ending, write))[0], values, atol=0.01)


@pytest.mark.parametrize(
    ("trained", "white", "dtype", "said"),
    [
        ((1, np.float32), 255, np.float32, "far outside"),
        ((4095, np.uint16), 65535, np.uint16, "far outside"),
        ((255, np.float32), 1, np.float32, "under a tenth"),
        ((65535, np.uint16), 4095, np.uint16, "under a tenth"),
        ((255, np.uint8), 65535, np.uint16, "integer pixels, unlike"),
        ((1, np.float32), 255, np.uint8, "8-bit pixels, unlike"),
    ],
)
def test_later_images_on_another_scale_are_named(model_of, tmp_path, trained, white, dtype, said):
    model = model_of(*trained)
    with pytest.warns(CardcpWarning, match=rf"1 of 1 images, such as \S*0\.tif .*{said}"):
        model.predict(saved(tmp_path, [(RAMP * white).astype(dtype)]))


def test_one_faint_image_among_others_is_named(model_of, tmp_path):
    paths = saved(tmp_path, [(RAMP * white).astype(np.float32) for white in (255, 1, 200)])
    with pytest.warns(CardcpWarning, match=r"1 of 3 images, such as \S*1\.tif"):
        model_of(255, np.float32).predict(paths)


def assert_format_1_reads(paths, expected):
    with watching() as batches:
        load(Path(__file__).parents[1] / "stored/1/images").predict(paths)
    found = [(127.5 * (batch[0] + 1)).round().permute(1, 2, 0).numpy() for batch in batches]
    assert any((each == expected).all() for each in found)  # another is its mirror image


@pytest.mark.parametrize(("top", "white"), [(1, 1), (1.02, 255), (255, 255), (300, 65535)])
def test_a_format_1_model_reads_floats_as_it_did(tmp_path, top, white):
    values = (RAMP[3::4, 3::4] * top).astype(np.float32)
    assert_format_1_reads(saved(tmp_path, [values]), (values * (255 / white)).round()[..., None])


def test_a_format_1_model_reads_deep_colour_as_it_did(tmp_path):
    values = (4095 * np.dstack([RAMP, RAMP.T, 1 - RAMP])[::4, ::4]).astype(np.uint16)
    assert_format_1_reads(saved(tmp_path, [values], "png", write_png), values >> 8)


def test_held_out_images_do_not_set_the_range(call, tmp_path):
    for part, white in [("test", 9), ("train", 1)]:
        paths = saved(tmp_path / "photos" / part, [(RAMP * white).astype(np.float32)] * 20)
    keys = *FROM_SCRATCH, "backbone.mirror=false"
    call("train", "data=folder", "data.path=photos", *keys, "run=run").ok()
    pixels = seen(load("run", backbone_class=Probe), paths[:1])
    np.testing.assert_allclose(pixels[0, ..., 0], RAMP, atol=1e-6)


@pytest.fixture(scope="module", params=[np.nan, 7, 9e37 * (2 * RAMP - 1), 1e-44 * RAMP])
def odd_model(fit, request):
    return fit([(0 * RAMP + request.param).astype(np.float32)] * 4)[0]


@given(arrays(np.float32, (4, 4), elements=st.floats(width=32)))
def test_any_floats_give_finite_pixels(odd_model, tmp_path_factory, values):
    assert np.isfinite(seen(odd_model, saved(tmp_path_factory.getbasetemp(), [values]))).all()
