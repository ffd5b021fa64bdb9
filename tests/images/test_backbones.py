"""Each backbone, with its own preprocessing and from each kind of start."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from cardcp.data.base import Rows
from cardcp.data.columns import Number
from cardcp.data.disk_rows import DiskRows
from cardcp.data.images.base import Collection
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError
from cardcp.models.backbones import Started, settle
from cardcp.networks.images.published import Timm
from cardcp.runs.catalogue import Catalogue

TENCH, SPRINGER, TISSUE = "n01440764", "n02102040", "n15075141"  # ImageNet's 0, 217 and 999


def started(kind, classes="abc", shape=(3, 32), images=100, **keys):
    cls, rows = Catalogue().cls("backbone", kind), Rows(None, torch.zeros(images))
    keys = (
        {"weights": "none", "mode": "auto", "size": None}
        | Catalogue().defaults("backbone", kind)
        | keys
    )
    keys = settle(cls, keys, Collection(rows, [*classes], [*shape], None))
    return Started(cls, Preprocessing([], [Number("y")], [*classes], [*shape]), **keys).eval()


@pytest.mark.parametrize("shape", [(1, 28), (3, 33)])
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("cnn", {}),
        ("lenet5", {}),
        ("resnet18", {}),
        ("shufflenet", {"weights": "none"}),
        ("timm", {"weights": "none", "name": "test_resnet"}),
        ("timm", {"weights": "none", "name": "test_vit", "size": 64}),
    ],
)
def test_a_backbone_sees_grey_and_colour(kind, keys, shape):
    backbone = started(kind, shape=shape, **keys)
    pixels = torch.randint(256, (2, shape[0], shape[1], shape[1]), dtype=torch.uint8)
    sight = backbone.see(pixels)
    torch.testing.assert_close(sight.logits, backbone(pixels[None])[0])
    head = backbone.network.body.get_submodule(backbone.network.head_name)
    torch.testing.assert_close(head(sight.features), sight.logits)
    assert sight.logits.shape == (2, 3) and sight.details.shape != sight.features.shape


def test_timm_has_the_ncp_papers_architectures():
    names = ["resnext101_32x8d", "resnet152", "resnet101", "resnet50", "resnet18", "densenet161"]
    sizes = [Timm.publication(name=f"{n}.tv_in1k")[:2] for n in [*names, "vgg16", "inception_v3"]]
    assert sizes == [(224, 1000)] * 7 + [(299, 1000)]
    with pytest.raises(CardcpError, match="Did you mean resnet18"):
        Timm.publication(name="resnet18.a1_in1")


def test_some_classes_map_onto_a_pretrained_head_as_timm_would_run_it(tmp_path):
    model = timm.create_model("test_resnet").eval()
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "weights.safetensors")
    backbone = started(
        "timm", [TENCH, SPRINGER, TISSUE], (3, 300), name="test_resnet", weights=path
    )
    backbone.load_start()
    assert (backbone.mode, backbone.head) == ("frozen", "imagenet")
    noise = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    photo = Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels, theirs = backbone.view.of(photo)[None], transform(photo)[None]
    assert (backbone.network._scaled(pixels) - theirs).abs().mean() < 0.02
    expected = model(theirs)[:, [0, 217, 999]]
    torch.testing.assert_close(backbone.see(pixels).logits, expected, atol=2e-3, rtol=0)


def test_the_users_own_weights(tmp_path):
    theirs, path = started("cnn").network.body.state_dict(), tmp_path / "own.pt"
    torch.save({"state_dict": {f"module.{k}": v for k, v in theirs.items()}, "epoch": 3}, path)
    same = started("cnn", weights=path)
    same.load_start()
    torch.testing.assert_close(same.network.body.state_dict(), theirs)
    assert (same.mode, same.head) == ("frozen", "own")

    other = started("cnn", "ab", images=5000, weights=path)
    other.load_start()
    assert (other.mode, other.head) == ("finetune", "new")
    assert torch.equal(other.network.body.first[0].weight, theirs["first.0.weight"])
    with pytest.raises(CardcpError, match="does not fit this backbone"):
        started("lenet5", weights=path).load_start()
    torch.save(same, path)
    with pytest.raises(CardcpError, match="not safe to load"):
        started("cnn", weights=path)
    with pytest.raises(CardcpError, match="has changed"):
        other.load_start()


@pytest.mark.parametrize("keys", [{"mode": "frozen"}, {"weights": "pretrained"}, {"size": 2}])
def test_keys_that_cannot_work_are_refused(keys):
    with pytest.raises(CardcpError, match="backbone"):
        started("cnn", **keys)


def test_rows_on_disk_are_whole_or_absent(tmp_path):
    values, path = torch.randn(9, 4), tmp_path / "rows.npy"
    with DiskRows.writing(path, (9, 4)) as write:
        for piece in values.split(2):
            write(piece)
    rows, some = DiskRows.open(path, (9, 4)), torch.tensor([[8, 0], [3, 3]])
    assert torch.equal(rows[some], values[some]) and torch.equal(rows[7:20], values[7:])
    assert np.array_equal(np.load(path), values)
    path.write_bytes(path.read_bytes()[:-1])
    assert DiskRows.open(path, (9, 4)) is None
