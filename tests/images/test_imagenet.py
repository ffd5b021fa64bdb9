"""ImageNet's layouts give the same rows, and its training images never judge a pretrained head."""

import shutil
import tarfile

import numpy as np
import pytest
from scipy.io import savemat

from cardcp.data.images.folder import Folder
from cardcp.data.new_rows import NewRows
from cardcp.errors import CardcpError, CardcpWarning

WNIDS = ["n01440764", "n02102040", "n15075141"]
ILSVRC_IDS = dict(zip(WNIDS, [3, 1, 2], strict=True))


def loaded(path, pretrained=True, **keys):
    data = Folder(path=str(path), test=None, calibration=None, **keys)
    data.comes_trained = pretrained
    data.setup()
    return data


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


@pytest.mark.parametrize("classes", [None, WNIDS[1:]])
@pytest.mark.parametrize("label", [kaggle, nested_kaggle, devkit, packed_devkit])
def test_a_flat_val_gives_the_rows_of_class_folders(root, label, classes):
    expected = loaded(root, classes=classes)
    label(root, flatten(root))
    data = loaded(root, classes=classes)
    assert data.fingerprint == expected.fingerprint
    for rows in ("calibration_rows", "test_rows"):
        assert getattr(data, rows).keys().tolist() == getattr(expected, rows).keys().tolist()
        assert all(name.startswith("val/") for name in getattr(data, rows).x.names)


@pytest.mark.parametrize("place", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"])
def test_val_alone_from_any_level(root, place):
    labels = flatten(root)
    nested_kaggle(root, labels)
    shutil.rmtree(root / "ILSVRC/Data/CLS-LOC/train")
    data = Folder(path=str(root / place), test=None, calibration=None)
    data.comes_trained, data.learns = True, False
    data.setup()
    x, y = data.test_rows
    assert [labels[name[-28:-5]] for name in x.names] == [WNIDS[i] for i in y] and len(y) == 6


@pytest.mark.parametrize("pretrained", [True, False])
def test_missing_labels_are_refused(root, pretrained):
    labels = flatten(root)
    with pytest.raises(CardcpError, match=r"no labels for 12 .*LOC_val_solution\.csv"):
        loaded(root, pretrained)
    devkit(root, labels)
    next(root.glob("*/data/meta.mat")).write_bytes(b"cut")
    with pytest.raises(CardcpError, match="cannot be read"):
        loaded(root, pretrained)
    labels.popitem()
    kaggle(root, labels)
    with pytest.raises(CardcpError, match="no labels for 1 of"):
        loaded(root, pretrained)


def test_a_pretrained_head_is_never_judged_on_train(root, tmp_path):
    shutil.rmtree(root / "val")
    (tmp_path / "linked").symlink_to(root / "train")
    shutil.copytree(root / "train", tmp_path / "renamed")
    for path in (root, root / "train", tmp_path / "linked", tmp_path / "renamed"):
        with pytest.raises(CardcpError, match="holds training images"):
            loaded(path)
        assert len(loaded(path, pretrained=False).calibration_rows.y)


def test_nor_is_a_users_own_head(tmp_path, draw_images):
    draw_images(tmp_path / "train", count=6)
    shutil.copytree(tmp_path / "train/cat", tmp_path / "test")  # unlabelled, as on Kaggle
    with pytest.warns(CardcpWarning, match="not read"), pytest.raises(CardcpError, match="train"):
        loaded(tmp_path)


def test_training_images_moved_into_val_are_named(root):
    path = next(root.glob("train/*/*"))
    path.rename(root / "val" / path.relative_to(root / "train"))
    with pytest.warns(CardcpWarning, match=path.name):
        loaded(root)


def test_new_rows_may_be_a_flat_val_but_not_train(root):
    kaggle(root, flatten(root))
    rows = NewRows(path=str(root / "val"), test=0, dialect={})
    rows.preprocessing = loaded(root).preprocessing
    rows.setup()
    assert rows.calibration_rows.y.bincount().tolist() == [4, 4, 4]
    rows.path = str(root / "train")
    with pytest.raises(CardcpError, match="holds training images"):
        rows.setup()
