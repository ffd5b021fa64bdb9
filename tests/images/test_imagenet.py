"""ImageNet's layouts give the same rows, and its training images never judge a pretrained head."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from probe import FROM_SCRATCH, by_colour, frozen, metrics
from safetensors.numpy import load_file
from scipy.io import savemat

WNIDS = ["n01440764", "n02102040", "n15075141"]
ILSVRC_IDS = dict(zip(WNIDS, [3, 1, 2], strict=True))


@pytest.fixture
def train(call):
    """With a pretrained head, which reads each class's colour, unless `keys` name another."""

    def run(path, *keys, run="run"):
        keys = keys or frozen(by_colour(range(3)))
        return call("train", "data=folder", f"data.path={path}", *keys, f"run={run}")

    return run


@pytest.fixture
def root(tmp_path, draw_images):
    """Class folders, with ImageNet's file names."""
    root = tmp_path / "imagenet"
    for path in sorted(draw_images(root / "train", WNIDS, 6, side=4).glob("*/*")):
        path.rename(path.with_name(f"{path.parent.name}_{path.stem}.JPEG"))
    paths = sorted(draw_images(root / "val", WNIDS, 4, side=4, seed=1).glob("*/*"))
    for number, path in zip(np.random.default_rng(0).permutation(12) + 1, paths, strict=True):
        path.rename(path.with_name(f"ILSVRC2012_val_{number:08}.JPEG"))
    return root


def flatten(root):
    labels = {path.stem: path.parent.name for path in root.glob("val/*/*")}
    for path in list(root.glob("val/*/*")):
        path.rename(root / "val" / path.name)
    for wnid in WNIDS:
        (root / "val" / wnid).rmdir()
    return labels


def kaggle(root, labels):
    rows = [f"{stem},{wnid} 1 2 3 4 {wnid} 5 6 7 8 " for stem, wnid in labels.items()]
    (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))


def nested_kaggle(root, labels):
    (inner := root / "ILSVRC/Data/CLS-LOC").mkdir(parents=True)
    for part in ("train", "val"):
        (root / part).rename(inner / part)
    (root / "ILSVRC/Annotations/CLS-LOC/val").mkdir(parents=True)
    kaggle(root, labels)


def devkit(root, labels):
    (data := root / "ILSVRC2012_devkit_t12/data").mkdir(parents=True)
    ids = "".join(f"{ILSVRC_IDS[labels[stem]]}\n" for stem in sorted(labels))
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text(ids)
    rows = [*sorted((i, wnid, 0) for wnid, i in ILSVRC_IDS.items()), (4, "n00001740", 3)]
    fields = [("ILSVRC2012_ID", object), ("WNID", object), ("num_children", object)]
    savemat(data / "meta.mat", {"synsets": np.array(rows, fields)[:, None]})


def packed_devkit(root, labels):
    devkit(root, labels)
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        archive.add(root / "ILSVRC2012_devkit_t12", "ILSVRC2012_devkit_t12")
    shutil.rmtree(root / "ILSVRC2012_devkit_t12")


@pytest.mark.parametrize(
    ("label", "first"), [(kaggle, 0), (nested_kaggle, 1), (devkit, 1), (packed_devkit, 0)]
)
def test_a_flat_val_gives_the_rows_of_class_folders(train, root, label, first):
    keys = *frozen(by_colour(range(first, 3))), f"data.classes={WNIDS[first:]}"
    train(root, *keys, run="folders").ok()
    label(root, flatten(root))
    train(root, *keys, run="flat").ok()
    np.testing.assert_equal(*(load_file(f"{run}/rows.safetensors") for run in ("folders", "flat")))
    assert metrics("flat") == metrics("folders")
    assert metrics("flat")["n_calibration"] == metrics("flat")["n_test"] == 2 * (3 - first)


@pytest.mark.parametrize("place", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"])
def test_val_alone_from_any_level(train, root, place):
    nested_kaggle(root, flatten(root))
    shutil.rmtree(root / "ILSVRC/Data/CLS-LOC/train")
    train(root / place).ok()
    assert (metrics()["n_test"], metrics()["accuracy"]) == (6, 1)


def test_missing_labels_are_refused(train, root):
    labels = flatten(root)
    for keys in (), FROM_SCRATCH:
        train(root, *keys).refused("no labels for 12 ", "LOC_val_solution.csv")
    devkit(root, labels)
    next(root.glob("*/data/meta.mat")).write_bytes(b"cut")
    train(root).refused("cannot be read")
    labels.popitem()
    kaggle(root, labels)
    train(root).refused("no labels for 1 of")


def test_a_pretrained_head_is_never_judged_on_train(train, root):
    shutil.rmtree(root / "val")
    Path("linked").symlink_to(root / "train")
    shutil.copytree(root / "train", "renamed")
    for path in (root, root / "train", "linked", "renamed"):
        train(path).refused("holds training images")
    train(root / "train", *FROM_SCRATCH).ok()
    assert metrics()["n_calibration"]


def test_nor_is_a_users_own_head(train, tmp_path, draw_images):
    draw_images(tmp_path / "pets/train", count=6, side=4)
    shutil.copytree("pets/train/cat", "pets/test")  # unlabelled, as on Kaggle
    train("pets").refused("not read", "holds training images")


def test_training_images_moved_into_val_are_named(train, root):
    path = next(root.glob("train/*/*"))
    path.rename(root / "val" / path.relative_to(root / "train"))
    assert path.name in train(root).ok().err


def test_new_rows_may_be_a_flat_val_but_not_train(train, call, root):
    kaggle(root, flatten(root))
    train(root).ok()
    evaluate = "evaluate", "run=run", FROM_SCRATCH[1]
    call(*evaluate, f"input={root}/val").ok()
    (found,) = map(metrics, Path("run/evaluation").iterdir())
    assert (found["n_test"], found["accuracy"]) == (12, 1)
    call(*evaluate, f"input={root}/train").refused("holds training images")
