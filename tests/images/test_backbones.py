"""Each backbone, with its own preprocessing and from each kind of start."""

import argparse

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn

from cardcp.data.columns import Number
from cardcp.data.disk_rows import DiskRows
from cardcp.data.images.base import Collection
from cardcp.data.preprocessing import Preprocessing
from cardcp.data.rows import Rows
from cardcp.errors import CardcpError, CardcpWarning
from cardcp.models.backbones import ImageBackbone, resolve_backbone
from cardcp.networks.images.published import Timm
from cardcp.runs.registry import Registry

TENCH, SPRINGER, TISSUE = "n01440764", "n02102040", "n15075141"  # ImageNet's 0, 217 and 999


def started(kind, classes="abc", shape=(3, 32), images=100, source=(), **keys):
    named, rows = isinstance(kind, str), Rows(None, torch.zeros(images))
    cls = Registry().cls("backbone", kind) if named else kind
    defaults = Registry().defaults("backbone", kind) if named else {}
    keys = {"weights": "none", "mode": "auto", "size": None} | defaults | keys
    keys = resolve_backbone(cls, keys, Collection(rows, [*classes], [*shape], None))
    preprocessing = Preprocessing([], [Number("y")], [*classes], [*shape], dict(source))
    return ImageBackbone(cls, preprocessing, **keys).eval()


class Net(nn.Module):
    """Its head is not the last layer that it defines, and it calls `view`."""

    def __init__(self, channels, hidden=5):
        super().__init__()
        self.fc, self.fc1 = nn.Linear(hidden, 10), nn.LazyLinear(hidden)
        self.convolution = nn.Conv2d(channels, 2, 3)

    def forward(self, x):
        return self.fc(self.fc1(self.convolution(x).view(len(x), -1)).tanh())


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
    output = backbone.forward_features(pixels)
    torch.testing.assert_close(output.logits, backbone(pixels[None])[0])
    head = backbone.network.body.get_submodule(backbone.network.head_name)
    torch.testing.assert_close(head(output.features), output.logits)
    assert output.logits.shape == (2, 3) and output.intermediate.shape != output.features.shape


def test_timm_has_the_ncp_papers_architectures():
    names = ["resnext101_32x8d", "resnet152", "resnet101", "resnet50", "resnet18", "densenet161"]
    sizes = [
        Timm.pretrained_info(name=f"{n}.tv_in1k")[:2] for n in [*names, "vgg16", "inception_v3"]
    ]
    assert sizes == [(224, 1000)] * 7 + [(299, 1000)]
    with pytest.raises(CardcpError, match="Did you mean resnet18"):
        Timm.pretrained_info(name="resnet18.a1_in1")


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
    torch.testing.assert_close(
        backbone.forward_features(pixels).logits, expected, atol=2e-3, rtol=0
    )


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


def test_a_checkpoint_from_timms_saver(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    arguments = argparse.Namespace(model="test_resnet", lr=0.1)
    optimizer = torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, metric=1.0)
    backbone = started("timm", name="test_resnet", weights=tmp_path / "model_best.pth.tar")
    backbone.load_start()
    assert backbone.head == "own"
    torch.testing.assert_close(backbone.network.body.state_dict(), model.state_dict())


@pytest.mark.parametrize("outputs", [1000, 7, 0])
def test_a_vits_file_is_resized_for_small_images(tmp_path, outputs):
    theirs = timm.create_model("test_vit", num_classes=outputs).state_dict()
    torch.save(theirs, path := tmp_path / "vit.pth")
    backbone = started("timm", name="test_vit", weights=path)
    backbone.load_start()
    ours = backbone.network.body.state_dict()
    expected = timm.layers.resample_abs_pos_embed(theirs["pos_embed"], [8, 8])
    assert backbone.network.size == 128 and torch.equal(ours["pos_embed"], expected)
    assert torch.equal(ours["blocks.0.attn.qkv.weight"], theirs["blocks.0.attn.qkv.weight"])
    del theirs["norm.weight"]
    torch.save(theirs, path)
    with pytest.raises(CardcpError, match="does not fit this backbone"):
        started("timm", name="test_vit", weights=path).load_start()


def test_a_vit_with_its_own_head_runs_at_the_size_that_it_trained_on(tmp_path):
    model = timm.create_model("test_vit", num_classes=3, img_size=32)
    torch.save(model.state_dict(), path := tmp_path / "vit.pth")
    assert started("timm", name="test_vit", weights=path).network.size == 32
    with pytest.warns(CardcpWarning, match="backbone.size"):
        started("timm", shape=(3, 100), name="test_vit", weights=path)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(600, 300), (280, 300)])
def test_timms_crop_mode_holds_except_in_format_1(monkeypatch, crop_mode, shape):
    config = timm.get_pretrained_cfg("test_resnet")
    monkeypatch.setattr(config, "crop_mode", crop_mode)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    noise = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    photo = Image.fromarray(noise).resize(shape, Image.Resampling.BICUBIC)
    for source, mode in [({"crop_mode": "published"}, crop_mode), ({}, "center")]:
        backbone = started("timm", shape=(3, 300), name="test_resnet", source=source)
        keys = timm.data.resolve_data_config({"crop_mode": mode}, config.to_dict())
        theirs = timm.data.create_transform(**keys)(photo)
        assert (
            backbone.network._scaled(backbone.view.of(photo)[None]) - theirs
        ).abs().mean() < 0.03


def test_a_plain_module_is_a_backbone(tmp_path):
    backbone, pixels = started(Net, hidden=4), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    net, output = backbone.network.body, backbone.forward_features(pixels)
    assert output.features.shape == (2, 4) and output.logits.shape == (2, 3)
    torch.testing.assert_close(net.fc(output.features), output.logits)
    torch.testing.assert_close(net(pixels / 127.5 - 1), output.logits)
    backbone.train()(pixels[None]).sum().backward()
    assert all(weight.grad is not None for weight in backbone.parameters())

    torch.save(net.state_dict(), path := tmp_path / "net.pt")
    for classes, head in [("abc", "own"), ("abcd", "new")]:
        again = started(Net, classes, hidden=4, weights=path)
        again.load_start()
        assert again.head == head and torch.equal(again.network.body.fc1.weight, net.fc1.weight)


@pytest.mark.parametrize(
    ("cls", "keys", "said"),
    [
        (Net, {"hiden": 4}, "hiden"),
        (Net, {"channels": 1}, "cannot be built and run"),
        (nn.Flatten, {}, "must end in an nn.Linear"),
    ],
)
def test_a_module_that_cannot_be_a_backbone_is_refused(cls, keys, said):
    with pytest.raises(CardcpError, match=said):
        started(cls, **keys)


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
