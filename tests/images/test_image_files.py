"""Odd files are read rightly, and bad ones are named before any training."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cardcp.data.images import decoding, scan
from cardcp.data.images.folder import Folder
from cardcp.data.images.view import View, flipped, shifted
from cardcp.errors import CardcpError, CardcpWarning
from cardcp.progress import silent

# Four quarters of different brightness show any turn or mirroring.
GREY = np.kron([[30, 100], [170, 240]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], -1)
LOSSLESS = {"quality": 100, "subsampling": 0}  # nearly


def seen(folder, name, size=32):
    images = scan.checked(folder, [name], silent)
    pixels = images.pixels(View(3, size, ranges=images.ranges()))
    return pixels[0].permute(1, 2, 0).numpy().astype(int)


def folder_data(path, learns=True, **keys):
    data = Folder(path=str(path), **{"test": None, "calibration": None} | keys)
    data.learns = learns
    data.setup()
    return data


def counts(data):
    return [len(rows.y) for rows in (data.train_rows, data.calibration_rows, data.test_rows)]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY[..., None]),
        ("grey_alpha.png", Image.fromarray(GREY).convert("LA"), GREY[..., None]),
        ("opaque.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("clear.png", Image.fromarray(np.dstack([COLOUR, 0 * GREY])), 255),
        ("palette.gif", Image.fromarray(COLOUR).quantize(4), COLOUR),
        ("cmyk.jpg", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("sixteen.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("sixteen.tif", Image.fromarray(GREY.astype(np.uint16) * 257), GREY[..., None]),
        ("float.tif", Image.fromarray((GREY / 255).astype(np.float32)), GREY[..., None]),
        ("bits.png", Image.fromarray(GREY > 128), 255 * (GREY > 128)[..., None]),
        ("SHOUTING.JPG", Image.fromarray(COLOUR), COLOUR),
        ("tiny.png", Image.new("RGB", (1, 1), (10, 20, 30)), np.array([10, 20, 30])),
        ("thin.png", Image.new("RGB", (1, 5000), (10, 20, 30)), np.array([10, 20, 30])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_image_looks_as_it_would_in_a_viewer(tmp_path, name, image, expected):
    image.save(tmp_path / name, **(LOSSLESS if name.lower().endswith("jpg") else {}))
    assert scan.image_names(tmp_path) == [name]
    assert np.abs(seen(tmp_path, name) - expected).mean() < 3


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_as_its_camera_says(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(COLOUR, turns)).save(tmp_path / "a.jpg", exif=exif, **LOSSLESS)
    assert np.abs(seen(tmp_path, "a.jpg") - COLOUR).mean() < 3


def test_stray_files_are_skipped(tmp_path, draw_images):
    draw_images(tmp_path)
    for name in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "cat/Thumbs.db", "README.txt"):
        (tmp_path / name).write_text("not an image")
    for name in ("__MACOSX/cat", ".ipynb_checkpoints", "dog/.thumbnails"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_text("not an image")
    (tmp_path / "cat/again").symlink_to(tmp_path / "cat")
    data = folder_data(tmp_path)
    assert (data.preprocessing.classes, sum(counts(data))) == (["cat", "dog", "owl"], 90)


@pytest.mark.parametrize("ending", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.7])
def test_a_cut_off_image_is_named(tmp_path, draw_images, ending, kept):
    path = draw_images(tmp_path) / f"dog/cut.{ending}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)).save(path)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(CardcpError, match=f"dog/cut.{ending}"):
        folder_data(tmp_path)
    path.unlink()
    assert sum(counts(folder_data(tmp_path))) == 90


@pytest.mark.parametrize("side", [11_000, 20_000])
def test_an_oversized_image_is_named(tmp_path, draw_images, side):
    Image.new("1", (side, side)).save(draw_images(tmp_path) / "owl/huge.png")
    with pytest.raises(CardcpError, match=r"owl/huge\.png: .*limit"):
        folder_data(tmp_path)


def test_faults_of_layout_are_named(tmp_path, draw_images):
    (draw_images(tmp_path / "a") / "yak").mkdir()
    with pytest.raises(CardcpError, match="yak holds no images"):
        folder_data(tmp_path / "a")
    with pytest.raises(CardcpError, match="0 subfolders"):
        folder_data(tmp_path / "a/cat")
    (tmp_path / "a/yak/1.HEIC").write_text("")
    with pytest.raises(CardcpError, match="as JPEG or PNG"):
        folder_data(tmp_path / "a")
    (tmp_path / "a/yak/1.HEIC").rename(tmp_path / "a/yak" / os.fsdecode(b"caf\xe9.png"))
    with pytest.raises(CardcpError, match="not UTF-8"):
        folder_data(tmp_path / "a")
    draw_images(tmp_path / "b/train"), draw_images(tmp_path / "b/test", ["cat", "owl"])
    with pytest.raises(CardcpError, match="test lacks dog"):
        folder_data(tmp_path / "b")
    Image.new("RGB", (4, 4)).save(tmp_path / "b/train/loose.png")
    with pytest.warns(CardcpWarning, match="loose.png"):
        assert sum(counts(folder_data(tmp_path / "b", classes=["owl", "cat"]))) == 120


@pytest.mark.parametrize(
    ("parts", "classes", "learns", "expected"),
    [
        ([""], "ab", True, [72, 18, 10]),
        ([""], "ab", False, [0, 50, 50]),
        (["train", "test"], "ab", True, [80, 20, 100]),
        (["Train", "valid", "test"], "ab", True, [100, 100, 100]),
        (["train", "val"], "ab", False, [100, 50, 50]),
        (["train", "val"], ["n01440764", "n02102040"], True, [100, 50, 50]),
        (["val"], ["n01440764", "n02102040"], False, [0, 50, 50]),
        ([""], ["train", "test"], True, [72, 18, 10]),  # a train may be a class
    ],
)
def test_each_image_is_in_one_part(tmp_path, draw_images, parts, classes, learns, expected):
    for seed, part in enumerate(parts):
        draw_images(tmp_path / part, classes, 50, side=4, seed=seed)
    data = folder_data(tmp_path, learns)
    assert counts(data) == expected
    names = [
        name for r in (data.train_rows, data.calibration_rows, data.test_rows) for name in r.x.names
    ]
    assert len(set(names)) == sum(expected)
    for name, y in zip(data.test_rows.x.names, data.test_rows.y, strict=True):
        assert name.split("/")[-2] == data.preprocessing.classes[y]


def test_only_a_changed_file_is_looked_at_again(tmp_path, draw_images, monkeypatch):
    before, path = folder_data(draw_images(tmp_path)).fingerprint, tmp_path / "cat/0.png"
    calls = []
    monkeypatch.setattr(scan, "decode", lambda *a: calls.append(a) or decoding.decode(*a))
    assert (folder_data(tmp_path).fingerprint, len(calls)) == (before, 0)
    status, other = path.stat(), (tmp_path / "cat/1.png").read_bytes()
    path.write_bytes(other.ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (folder_data(tmp_path).fingerprint != before, len(calls)) == (True, 1)


@given(
    st.lists(st.floats(0, 0.999), min_size=5, max_size=5), st.integers(1, 99), st.integers(1, 99)
)
def test_a_random_crop_stays_inside_the_image(u, width, height):
    pixels = View(3, 8).of(Image.new("RGB", (width, height), "white"), u)
    assert pixels.shape == (3, 8, 8) and (pixels == 255).all()


def test_shifts_and_flips():
    pixels = torch.arange(2 * 16 * 16).view(1, 2, 16, 16)
    u = torch.tensor([[0.9, 0.5, 0, 0, 0.1]])
    assert torch.equal(shifted(pixels, u)[..., :-1, :], pixels[..., 1:, :])
    assert torch.equal(flipped(pixels, u), pixels.flip(-1))
    assert torch.equal(flipped(pixels, 1 - u), pixels)
