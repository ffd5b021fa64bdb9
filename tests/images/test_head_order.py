"""A head that trained in another order of the classes is named as such, and can be put right."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from probe import frozen, metrics

NATURAL = [f"kind_{i}" for i in range(1, 13)]
ODD = ["owl, grey", "007", "true", "it's", "é", "B", "a"]


@pytest.fixture
def calibrate(call, tmp_path):
    """Pixel i is white in the images of output i's class, and the head reads it."""

    def run(order, given=None, run="run"):
        for place, name in enumerate(order):
            (folder := tmp_path / "photos/val" / name).mkdir(parents=True, exist_ok=True)
            for i in range(20):
                pixels = np.full(64, i, np.uint8)
                pixels[place] = 255
                Image.fromarray(pixels.reshape(8, 8)).save(folder / f"{i}.png")
        keys = ["data=folder", "data.path=photos", *frozen(torch.eye(len(order), 3 * 8 * 8))]
        keys += [f"data.classes={json.dumps(given, ensure_ascii=False)}"] if given else []
        return call("calibrate", *keys, f"run={run}")

    return run


@pytest.mark.parametrize("order", [NATURAL, ODD])
def test_the_order_is_found_and_can_be_given(calibrate, order):
    ran = calibrate(order)
    ran.refused("another order", "data.classes")
    assert ("timm numbers" in ran.err) == (order == NATURAL)
    calibrate(order, order).ok()
    assert metrics()["accuracy"] == 1


def test_a_given_order_is_kept_with_a_warning(calibrate):
    assert "another order" in calibrate(NATURAL, sorted(NATURAL)).ok().err
    assert metrics()["accuracy"] < 0.2


def test_a_head_in_sorted_order_needs_none_given(calibrate):
    calibrate(sorted(NATURAL)).ok()
    assert metrics()["accuracy"] == 1
