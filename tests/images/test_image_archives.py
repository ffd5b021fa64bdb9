"""FashionMNIST, CIFAR and ImageNet, on small files in their documented layouts."""

import gzip
import hashlib
import tarfile

import numpy as np
import pytest
import torch

from cardcp.data.images import archives
from cardcp.errors import CardcpError
from cardcp.runs.registry import Registry

RANDOM = np.random.default_rng(0)


def loaded(name, **keys):
    data = Registry().cls("data", name)(**Registry().defaults("data", name) | keys)
    data.setup()
    return data


def assert_holds(rows, images, labels):
    found = {x.numpy().tobytes(): int(y) for x, y in zip(rows.x.array, rows.y, strict=True)}
    assert found == {x.tobytes(): y for x, y in zip(images, labels, strict=True)}


def write_fashion(folder):
    arrays = []
    for count in (50, 11):
        arrays += [
            RANDOM.integers(0, top, (count, *s), np.uint8) for top, s in ((255, (28, 28)), (10, ()))
        ]
    for name, array in zip(archives.FASHION_FILES, arrays, strict=True):
        header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
        (folder / f"{name}.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return arrays


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_fashion_mnist_is_downloaded_and_calibrates_apart(server, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "DEBIAN", tmp_path / "nowhere")
    (folder, address), root = server, str(tmp_path / "root")
    *_, images, labels = write_fashion(folder)
    sums = [sha256(folder / f"{name}.gz") for name in archives.FASHION_FILES]
    with pytest.raises(CardcpError, match="checksum"):
        loaded("fashion_mnist", root=root, url=address)
    data = loaded("fashion_mnist", root=root, url=address, sha256=sums)
    assert_holds(data.test_rows, images, labels)
    assert (len(data.train_rows.y), len(data.calibration_rows.y)) == (40, 10)
    assert not torch.isin(data.calibration_rows.keys(), data.train_rows.keys()).any()
    assert data.preprocessing.image == [1, 28]


def test_a_cut_off_idx_file_is_named(tmp_path):
    write_fashion(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes())[:-9])
    path.unlink()
    with pytest.raises(CardcpError, match="t10k-images-idx3-ubyte is cut off"):
        loaded("fashion_mnist", path=str(tmp_path))


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_from_its_archive_or_unpacked(server, tmp_path, name, classes):
    (served, address), keys = server, Registry().defaults("data", name)
    (folder := tmp_path / keys["folder"]).mkdir()
    (folder / keys["members"][0]).write_text("".join(f"c{i}\n" for i in range(classes)) + "\n")
    for member in keys["members"][1:]:
        images, labels = (
            RANDOM.integers(0, 255, (20, 3, 32, 32), np.uint8),
            RANDOM.integers(0, classes, 20),
        )
        coarse = b"\x03" * (name == "cifar100")
        records = (coarse + bytes([y]) + x.tobytes() for x, y in zip(images, labels, strict=True))
        (folder / member).write_bytes(b"".join(records))
    with tarfile.open(served / "a.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    source = {"url": f"{address}/a.tar.gz", "sha256": sha256(served / "a.tar.gz")}
    for data in (
        loaded(name, root=str(tmp_path / "root"), **source),
        loaded(name, path=str(tmp_path)),
    ):
        assert_holds(data.test_rows, images, labels)
        assert len(data.preprocessing.classes) == classes
    (folder / member).write_bytes(b"cut")
    with pytest.raises(CardcpError, match=f"{member} .* cut off"):
        loaded(name, path=str(folder))


def test_imagenet100_takes_its_classes_from_the_whole(tmp_path, draw_images):
    hundred = Registry().defaults("data", "imagenet100")["classes"]
    with pytest.raises(CardcpError, match="not downloaded"):
        loaded("imagenet100", root=str(tmp_path))
    for seed, part in enumerate(["train", "val"]):
        draw_images(tmp_path / "imagenet" / part, ["n01440764", *hundred], 2, side=4, seed=seed)
    for name, count in (("imagenet100", 100), ("imagenet", 101)):
        data = loaded(name, root=str(tmp_path))
        assert len(data.preprocessing.classes) == len(data.calibration_rows.y) == count
        assert all(name.startswith("val/") for name in data.calibration_rows.x.names)
