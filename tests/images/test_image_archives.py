"""FashionMNIST, CIFAR and ImageNet, on small files in their documented layouts."""

import gzip
import hashlib
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from probe import FROM_SCRATCH, frozen, metrics, watching

CONF = Path(__file__).resolve().parents[2] / "conf/data"
RANDOM = np.random.default_rng(0)


def marked(count, shape, classes):
    """Return noise in which pixel i is white for class i, and the classes."""
    images = RANDOM.integers(0, 200, (count, *shape), np.uint8)
    labels = RANDOM.integers(0, classes, count, np.uint8)
    images.reshape(count, -1)[range(count), labels] = 255
    return images, labels


def assert_tests_on(call, images, classes, *keys, run):
    """A head that reads the marks is given exactly these pixels, and gets every label right."""
    with watching() as batches:
        call("calibrate", *keys, *frozen(torch.eye(classes, images[0].size)), f"run={run}").ok()
    given = {(127.5 * (x + 1)).round().byte().numpy().tobytes() for x in torch.cat(batches)}
    assert {x.tobytes() for x in images} <= given
    found = metrics(run)
    assert found["accuracy"] == 1 and found["n_calibration"] + found["n_test"] == len(images)


def write_fashion(folder):
    paths = []
    for part, count in ("train", 50), ("t10k", 11):
        images, labels = marked(count, (28, 28), 10)
        for content, array in ("images-idx3", images), ("labels-idx1", labels):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            paths.append(folder / f"{part}-{content}-ubyte.gz")
            paths[-1].write_bytes(gzip.compress(header + array.tobytes()))
    return paths, images


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_fashion_mnist_is_downloaded_and_calibrates_apart(call, server, tmp_path, monkeypatch):
    monkeypatch.setattr("cardcp.data.images.archives.DEBIAN", tmp_path / "nowhere")
    paths, images = write_fashion(server[0])
    keys = ["data=fashion_mnist", "data.root=root", f"data.url={server[1]}"]
    call("train", *keys, *FROM_SCRATCH).refused("checksum")
    keys += [f"data.sha256={[*map(sha256, paths)]}"]
    call("train", *keys, *FROM_SCRATCH, "run=run").ok()
    assert (metrics()["n_calibration"], metrics()["n_test"]) == (10, 11)
    assert_tests_on(call, images, 10, *keys, run="frozen")


def test_a_cut_off_idx_file_is_named(call, tmp_path):
    path = write_fashion(tmp_path)[0][2]
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes())[:-9])
    path.unlink()
    ran = call("train", "data=fashion_mnist", "data.path=.", *FROM_SCRATCH)
    ran.refused("t10k-images-idx3-ubyte is cut off")


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_from_its_archive_or_unpacked(call, server, tmp_path, name, classes):
    (served, address), keys = server, yaml.safe_load((CONF / f"{name}.yaml").read_text())
    (folder := tmp_path / keys["folder"]).mkdir()
    (folder / keys["members"][0]).write_text("".join(f"c{i}\n" for i in range(classes)) + "\n")
    for member in keys["members"][1:]:
        images, labels = marked(20, (3, 32, 32), classes)
        coarse = b"\x03" * (name == "cifar100")
        records = (coarse + bytes([y]) + x.tobytes() for x, y in zip(images, labels, strict=True))
        (folder / member).write_bytes(b"".join(records))
    with tarfile.open(served / "a.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    source = f"data.url={address}/a.tar.gz", f"data.sha256='{sha256(served / 'a.tar.gz')}'"
    assert_tests_on(call, images, classes, f"data={name}", "data.root=root", *source, run="a")
    assert_tests_on(call, images, classes, f"data={name}", "data.path=.", run="b")
    (folder / member).write_bytes(b"cut")
    call("train", f"data={name}", f"data.path={folder}", *FROM_SCRATCH).refused(member, "cut off")


def test_imagenet100_takes_its_classes_from_the_whole(call, tmp_path, draw_images):
    hundred = yaml.safe_load((CONF / "imagenet100.yaml").read_text())["classes"]
    call("train", "data=imagenet100", "data.root=.", *FROM_SCRATCH).refused("not downloaded")
    for seed, part in enumerate(["train", "val"]):
        draw_images(tmp_path / "imagenet" / part, ["n01440764", *hundred], 2, side=4, seed=seed)
    for name, count in (("imagenet100", 100), ("imagenet", 101)):
        said = call("train", f"data={name}", "data.root=.", *FROM_SCRATCH).ok().err
        assert f"{2 * count} train, {count} calibrate, {count} test" in said
