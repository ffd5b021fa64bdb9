"""Workers start under spawn, as on macOS and Windows, and the feature cache keeps its names."""

import multiprocessing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from cardcp import files
from cardcp.data.batches import Folds
from cardcp.data.columns import Number
from cardcp.data.images.loading import ImageBatches, Loading
from cardcp.data.images.scan import images_at
from cardcp.data.images.view import View
from cardcp.data.preprocessing import Preprocessing
from cardcp.models import embedding
from cardcp.models.backbones import ImageBackbone
from cardcp.networks.images.small import CNN
from cardcp.progress import silent
from cardcp.ranks import Ranks
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import Hardware


@pytest.fixture
def spawn():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def images(tmp_path, draw_images):
    return images_at(draw_images(tmp_path, count=4), silent)


def embedder(**source):
    preprocessing = Preprocessing([], [Number("y")], ["a", "b"], [3, 8], source)
    keys = {"weights": "none", "sha256": None, "mode": "scratch", "head": "new", "mirror": False}
    return embedding.Embedder(ImageBackbone(CNN, preprocessing, size=8, width=1, **keys))


def test_spawned_workers_give_the_same_features(spawn, images, monkeypatch):
    monkeypatch.setattr(embedding, "PIXELS", 5 * 8**2)
    embed = embedder()
    alone, spawned = (embed(images, Fitter(Hardware(accelerator="cpu", workers=n))) for n in (0, 1))
    assert len(alone) == 12 and torch.equal(alone, spawned)


def test_spawned_workers_give_the_same_batches(spawn, images):
    def epoch(workers):
        y = torch.arange(12)
        keys = {"view": View(3, 16), "augment": ["move", "flip"], "loading": Loading(workers)}
        return list(ImageBatches(images, y, Folds.single(y, 0.1, 0), 4, 0, Ranks(), **keys))

    alone = epoch(0)
    assert len(alone) == 3
    torch.testing.assert_close(epoch(1), alone, rtol=0, atol=0)


def test_a_cache_keeps_its_format_1_name_unless_images_are_read_otherwise(monkeypatch):
    monkeypatch.setattr(files, "FORMAT_VERSION", 99)
    images = images_at(Path(__file__).parents[1] / "stored/1/images", silent)

    def name(embed):
        for values in embed.backbone.state_dict().values():
            values.fill_(1)
        return embed._digest(images)

    released = "4f1f556276da7e91fc7f58a9"
    assert name(embedder()) == name(embedder(ranges={"8-bit": [0, 255]})) == released
    squashed = embedder()
    squashed.backbone.view = replace(squashed.backbone.view, crop_mode="squash")
    others = [squashed, *(embedder(ranges={"float": [0, white]}) for white in (1, 255))]
    assert len({released, *map(name, others)}) == 4
