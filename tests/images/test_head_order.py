"""A head that trained in another order of the classes is named as such, and can be put right."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cardcp.data.images.folder import Folder
from cardcp.errors import CardcpError, CardcpWarning
from cardcp.models.backbones import ImageBackbone, resolve_backbone
from cardcp.models.embedding import KEY, Embedder
from cardcp.models.head_order import check_head_order
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import Hardware

NATURAL = [f"kind_{i}" for i in range(1, 13)]
ODD = ["owl, grey", "007", "true", "it's", "é", "B", "a"]


def linear(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, outputs, bias=False))


def write(folder, order):
    """Pixel i is white in the images of output i's class, and the head reads it."""
    for place, name in enumerate(order):
        (folder / "val" / name).mkdir(parents=True)
        for i in range(20):
            pixels = np.full(64, i, np.uint8)
            pixels[place] = 255
            Image.fromarray(pixels.reshape(8, 8)).save(folder / "val" / name / f"{i}.png")
    torch.save({"1.weight": torch.eye(len(order), 3 * 8 * 8)}, folder / "head.pt")


def checked(folder, classes=None):
    data = Folder(path=str(folder), test=None, calibration=None, classes=classes)
    keys = {"weights": folder / "head.pt", "mode": "auto", "size": None}
    keys = resolve_backbone(linear, keys, data.collection)
    data.comes_trained, data.learns = True, False
    data.setup()
    embedder = Embedder(ImageBackbone(linear, data.preprocessing, **keys))
    embedder.backbone.load_start()
    check_head_order(embedder, data, fitter := Fitter(Hardware(accelerator="cpu")))
    logits = embedder(data.test_rows.x, fitter)[:, KEY : KEY + len(data.collection.classes)]
    return data, (logits.argmax(1) == data.test_rows.y).float().mean()


@pytest.mark.parametrize("order", [NATURAL, ODD])
def test_the_order_is_found_and_can_be_given(tmp_path, order):
    write(tmp_path, order)
    with pytest.raises(CardcpError, match="another order") as caught:
        checked(tmp_path)
    assert ("timm numbers" in str(caught.value)) == (order == NATURAL)
    assert "data.classes" in str(caught.value)
    assert checked(tmp_path, order)[1] == 1


def test_a_given_order_is_kept_and_changes_no_fingerprint(tmp_path):
    write(tmp_path, NATURAL)
    with pytest.warns(CardcpWarning, match="another order"):
        data, accuracy = checked(tmp_path, sorted(NATURAL))
    assert accuracy < 0.2 and data.fingerprint == checked(tmp_path, NATURAL)[0].fingerprint


def test_a_head_in_sorted_order_needs_none_given(tmp_path):
    write(tmp_path, sorted(NATURAL))
    assert checked(tmp_path)[1] == 1
