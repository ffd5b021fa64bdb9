"""Odd files are read rightly, and bad ones are named before any training."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from probe import FROM_SCRATCH, Probe, by_colour, frozen, metrics, seen, watching

from cardcp import load

# Four quarters of different brightness show any turn or mirroring.
GREY = np.kron([[30, 100], [170, 240]], np.ones((16, 16))).astype(np.uint8)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], -1)
LOSSLESS = {"quality": 100, "subsampling": 0}  # nearly


@pytest.fixture(scope="module")
def model(call_in, draw_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    draw_images(folder / "photos", count=8, side=32)
    keys = "data=folder", "data.path=photos", *frozen(by_colour(range(3), 32), folder)
    call_in(folder, "calibrate", *keys, "run=run").ok()
    return load(folder / "run", backbone_class=Probe)


@pytest.fixture
def train(call):
    return lambda path, *keys: call(
        "train", "data=folder", f"data.path={path}", *FROM_SCRATCH, *keys
    )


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
def test_an_odd_image_looks_as_it_would_in_a_viewer(model, tmp_path, name, image, expected):
    image.save(tmp_path / name, **(LOSSLESS if name.lower().endswith("jpg") else {}))
    (pixels,) = seen(model, tmp_path)
    assert np.abs(255 * pixels - expected).mean() < 3


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_as_its_camera_says(model, tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(COLOUR, turns)).save(tmp_path / "a.jpg", exif=exif, **LOSSLESS)
    assert np.abs(255 * seen(model, tmp_path) - COLOUR).mean() < 3


def test_stray_files_are_skipped(train, tmp_path, draw_images):
    folder = draw_images(tmp_path / "photos")
    for name in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "cat/Thumbs.db", "README.txt"):
        (folder / name).write_text("not an image")
    for name in ("__MACOSX/cat", ".ipynb_checkpoints", "dog/.thumbnails"):
        (folder / name).mkdir(parents=True)
        (folder / name / "0.png").write_text("not an image")
    (folder / "cat/again").symlink_to(folder / "cat")
    said = train(folder).ok().err
    assert "3: cat, dog, owl" in said and "65 train, 16 calibrate, 9 test" in said


def test_cut_off_images_are_named(train, tmp_path, draw_images):
    folder = draw_images(tmp_path / "photos")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8))
    for ending in ("jpg", "png"):
        cut = {folder / f"dog/{kept}_kept.{ending}": kept for kept in (0, 0.1, 0.7)}
        for path, kept in cut.items():
            noise.save(path)
            os.truncate(path, int(kept * path.stat().st_size))
        train(folder).refused(*map(str, cut))
        for path in cut:
            path.unlink()
    assert "65 train, 16 calibrate, 9 test" in train(folder).ok().err


@pytest.mark.parametrize("side", [11_000, 20_000])
def test_an_oversized_image_is_named(train, tmp_path, draw_images, side):
    header = f"P5 {side} {side} 255\n"  # it must be refused before any pixel is read
    (draw_images(tmp_path / "photos", count=3) / "owl/huge.pgm").write_text(header)
    train("photos").refused("owl/huge.pgm", "limit")


def test_faults_of_layout_are_named(train, tmp_path, draw_images):
    (draw_images(tmp_path / "a") / "yak").mkdir()
    train("a").refused("yak holds no images")
    train("a/cat").refused("0 subfolders")
    (tmp_path / "a/yak/1.HEIC").write_text("")
    train("a").refused("as JPEG or PNG")
    (tmp_path / "a/yak/1.HEIC").rename(tmp_path / "a/yak" / os.fsdecode(b"caf\xe9.png"))
    train("a").refused("not UTF-8")
    draw_images(tmp_path / "b/train"), draw_images(tmp_path / "b/test", ["cat", "owl"], seed=1)
    train("b").refused("test lacks dog")
    Image.new("RGB", (4, 4)).save(tmp_path / "b/train/loose.png")
    said = train("b", "data.classes=[owl,cat]").ok().err
    assert "loose.png" in said and "48 train, 12 calibrate, 60 test" in said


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
        ([""], ["test", "train"], True, [72, 18, 10]),  # a train may be a class
    ],
)
def test_each_image_is_in_one_part(call, tmp_path, draw_images, parts, classes, learns, expected):
    for seed, part in enumerate(parts):
        draw_images(tmp_path / "photos" / part, classes, 50, side=4, seed=seed)
    keys = [*FROM_SCRATCH[:2], "model.prior.epochs=4", "model.prior.lr=0.03"]
    keys = keys if learns else frozen(by_colour(range(2)))
    said = call("train", "data=folder", "data.path=photos", *keys, "run=run").ok().err
    assert "{} train, {} calibrate, {} test".format(*expected) in said and "copies" not in said
    found = metrics()
    assert [found["n_calibration"], found["n_test"], found["accuracy"]] == [*expected[1:], 1]


def test_only_a_changed_file_is_looked_at_again(train, call, tmp_path, draw_images, monkeypatch):
    train(draw_images(tmp_path / "photos"), "run=run").ok()
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(a) or open_image(*a, **k))
    assert "already trained" in train(tmp_path / "photos", "run=run").ok().out and not opened
    path = tmp_path / "photos/cat/0.png"
    status, other = path.stat(), path.with_stem("1").read_bytes()
    path.write_bytes(other.ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    call("calibrate", "run=run", *FROM_SCRATCH, "alpha=0.2").refused("rows have changed")
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("augment", "side", "forms"),
    [
        ("[]", 16, [1]),
        ("[flip]", 16, [2]),
        ("[move]", 16, range(3, 10)),
        ("[move]", 80, range(10, 99)),
    ],
)
def test_augmentation_moves_and_mirrors_and_adds_no_border(train, tmp_path, augment, side, forms):
    light = Image.fromarray(128 + COLOUR // 2).resize((side, side), Image.Resampling.NEAREST)
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(25):
            light.save(tmp_path / f"photos/{name}/{i}.png")
    with watching(training=True) as batches:
        train("photos", f"data.augment={augment}").ok()
    found = torch.cat(batches).unique(dim=0)
    assert len(found) in forms and found.min() > 0
    assert augment != "[flip]" or torch.equal(found[0], found[1].flip(-1))
