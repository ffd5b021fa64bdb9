"""Each backbone, with its own preprocessing and from each kind of start."""

import argparse
import json
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from probe import watching
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from cardcp import CARDClassifier, CardcpError, CardcpWarning, load
from cardcp.networks.images.published import Timm

TENCH, SPRINGER, TISSUE = "n01440764", "n02102040", "n15075141"  # ImageNet's 0, 217 and 999


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


@pytest.fixture
def fit(tmp_path):
    """Trains for a step. Returns the model, its images, and its backbone's keys and weights."""

    def run(backbone, classes=3, shape=(3, 32), images=12, model="prior", **keys):
        x = torch.randint(256, (images, shape[0], shape[1], shape[1]), dtype=torch.uint8)
        keys = {key: str(value) if key == "weights" else value for key, value in keys.items()}
        settings = {f"backbone.{key}": value for key, value in keys.items()}
        fitted = CARDClassifier(
            model=model, backbone=backbone, settings=settings, trainer={"max_steps": 1}
        )
        fitted.fit(TensorDataset(x, torch.arange(images) % classes), None).save(tmp_path / "saved")
        stored = load_file(tmp_path / "saved/model/weights.safetensors").items()
        body = {name.partition(".body.")[2]: v.clone() for name, v in stored if ".body." in name}
        keys = json.loads((tmp_path / "saved/model/model.json").read_text())["backbone"]
        return SimpleNamespace(model=fitted, x=x, body=body, **keys)

    return run


@pytest.fixture
def imagenet_head(call, draw_images, tmp_path):
    """A run of three of ImageNet's classes, and the timm model whose weights it has."""

    def run():
        draw_images(tmp_path / "val", [TENCH, SPRINGER, TISSUE], 2, side=80)
        theirs = timm.create_model("test_resnet").eval()
        save_file(theirs.state_dict(), "own.safetensors")
        keys = "backbone=timm", "backbone.name=test_resnet", "backbone.weights=own.safetensors"
        keys += "data=folder", "data.path=val", "model=prior", "backbone.mirror=false"
        call("calibrate", *keys, "run=run").ok()
        return theirs

    return run


def photo(shape):
    noise = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    image = Image.fromarray(noise).resize(shape, Image.Resampling.BICUBIC)
    image.save("photo.png")
    return image


class Net(nn.Module):
    """Its head is not the last layer that it defines, and it calls `view`."""

    def __init__(self, channels, hidden=5):
        super().__init__()
        self.fc, self.fc1 = nn.Linear(hidden, 10), nn.LazyLinear(hidden)
        self.convolution = nn.Conv2d(channels, 2, 3)

    def forward(self, x):
        return self.fc(self.fc1(self.convolution(x).view(len(x), -1)).tanh())


@pytest.mark.parametrize(
    ("kind", "shape", "keys"),
    [
        ("resnet18", (1, 12), {}),  # colour is in test_the_papers_networks
        *(
            (kind, shape, keys)
            for shape in [(1, 28), (3, 33)]
            for kind, keys in [
                ("cnn", {"width": 4}),
                ("lenet5", {}),
                ("shufflenet", {"weights": "none", "size": 40}),
                ("timm", {"weights": "none", "name": "test_resnet", "size": 40}),
                ("timm", {"weights": "none", "name": "test_vit", "size": 64}),
            ]
        ),
    ],
)
def test_a_backbone_sees_grey_and_colour(fit, kind, shape, keys):
    found = fit(kind, shape=shape, model="card", **keys)
    together = found.model.predict_proba(found.x[:3])
    assert together.shape == (3, 3) and together.sum(1) == pytest.approx(1)
    np.testing.assert_allclose(found.model.predict_proba(found.x[:1]), together[:1], atol=1e-5)


def test_timm_has_the_ncp_papers_architectures():
    names = ["resnext101_32x8d", "resnet152", "resnet101", "resnet50", "resnet18", "densenet161"]
    sizes = [
        Timm.pretrained_info(name=f"{n}.tv_in1k")[:2] for n in [*names, "vgg16", "inception_v3"]
    ]
    assert sizes == [(224, 1000)] * 7 + [(299, 1000)]


def test_some_classes_map_onto_a_pretrained_head_as_timm_would_run_it(imagenet_head):
    model = imagenet_head()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = transform(photo((400, 300)))[None]
    with watching() as batches:
        ours = np.log(load("run").predict_proba(["photo.png"]))
    assert (batches[-1] - theirs).abs().mean() < 0.02
    expected = model(theirs)[:, [0, 217, 999]].log_softmax(1).detach()
    np.testing.assert_allclose(ours, expected, atol=2e-3)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timms_crop_mode_holds_except_in_format_1(imagenet_head, tmp_path, monkeypatch, crop_mode):
    def assert_crops(mode):
        keys = timm.data.resolve_data_config({"crop_mode": mode}, config.to_dict())
        for shape in (600, 300), (280, 300):
            theirs = timm.data.create_transform(**keys)(photo(shape))
            with watching() as batches:
                load("run").predict(["photo.png"])
            assert (batches[-1] - theirs).abs().mean() < 0.03

    config = timm.get_pretrained_cfg("test_resnet")
    monkeypatch.setattr(config, "crop_mode", crop_mode)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    imagenet_head()
    assert_crops(crop_mode)
    stored = json.loads((path := tmp_path / "run/model/model.json").read_text())
    stored["format_version"], stored["preprocessing"]["source"] = 1, {}
    path.write_text(json.dumps(stored))
    assert_crops("center")


def test_the_users_own_weights(fit, tmp_path):
    small, path = {"shape": (3, 8), "width": 2}, tmp_path / "own.pt"
    theirs = fit("cnn", **small).body
    torch.save({"state_dict": {f"module.{k}": v for k, v in theirs.items()}, "epoch": 3}, path)
    same = fit("cnn", weights=path, **small)
    assert (same.mode, same.head) == ("frozen", "own")
    torch.testing.assert_close(same.body["first.0.weight"], theirs["first.0.weight"])
    torch.testing.assert_close(same.body["fc.weight"], theirs["fc.weight"])

    other = fit("cnn", 2, images=2000, weights=path, **small)
    assert (other.mode, other.head) == ("finetune", "new")
    assert (other.body["first.0.weight"] - theirs["first.0.weight"]).abs().max() < 0.01
    with pytest.raises(CardcpError, match="does not fit this backbone"):
        fit("lenet5", weights=path)
    torch.save(nn.Linear(2, 2), path)
    with pytest.raises(CardcpError, match="not safe to load"):
        fit("cnn", weights=path)


def test_a_checkpoint_from_timms_saver(fit, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3)
    arguments = argparse.Namespace(model="test_resnet", lr=0.1)
    optimizer = torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, metric=1.0)
    found = fit("timm", name="test_resnet", size=32, weights=tmp_path / "model_best.pth.tar")
    assert found.head == "own"
    torch.testing.assert_close(found.body, dict(model.state_dict()))


@pytest.mark.parametrize("outputs", [1000, 7, 0])
def test_a_vits_file_is_resized_for_small_images(fit, tmp_path, outputs):
    theirs = timm.create_model("test_vit", num_classes=outputs).state_dict()
    torch.save(theirs, path := tmp_path / "vit.pth")
    found = fit("timm", name="test_vit", weights=path)
    expected = timm.layers.resample_abs_pos_embed(theirs["pos_embed"], [8, 8])
    assert found.size == 128 and torch.equal(found.body["pos_embed"], expected)
    assert torch.equal(found.body["blocks.0.attn.qkv.weight"], theirs["blocks.0.attn.qkv.weight"])
    del theirs["norm.weight"]
    torch.save(theirs, path)
    with pytest.raises(CardcpError, match="does not fit this backbone"):
        fit("timm", name="test_vit", weights=path)


def test_a_vit_with_its_own_head_runs_at_the_size_that_it_trained_on(fit, tmp_path):
    model = timm.create_model("test_vit", num_classes=3, img_size=32)
    torch.save(model.state_dict(), path := tmp_path / "vit.pth")
    assert fit("timm", name="test_vit", weights=path).size == 32
    with pytest.warns(CardcpWarning, match="backbone.size"):
        fit("timm", shape=(3, 100), name="test_vit", weights=path)


def test_a_plain_module_is_a_backbone(fit, tmp_path):
    net = Net(3, hidden=4)
    net.fc = nn.Linear(4, 3)
    net(torch.zeros(1, 3, 32, 32))  # makes its lazy layer
    torch.save(net.state_dict(), path := tmp_path / "net.pt")
    same, wider = (fit(Net, classes, hidden=4, weights=path, mirror=False) for classes in (3, 4))
    assert (same.head, wider.head) == ("own", "new") and wider.body["fc.weight"].shape == (4, 4)
    assert torch.equal(wider.body["fc1.weight"], net.fc1.weight)
    expected = net(same.x / 127.5 - 1).softmax(1).detach()
    np.testing.assert_allclose(same.model.predict_proba(same.x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("backbone", "keys", "said"),
    [
        (Net, {"channels": 1}, "cannot be built and run"),
        (nn.Flatten, {}, "must end in an nn.Linear"),
        ("cnn", {"mode": "frozen"}, "backbone.weights"),
        ("cnn", {"weights": "pretrained"}, "no pretrained weights"),
        ("cnn", {"size": 2}, "backbone.size"),
        ("timm", {"name": "resnet18.a1_in1", "weights": "none"}, "Did you mean resnet18"),
    ],
)
def test_what_cannot_be_a_backbone_is_refused(fit, backbone, keys, said):
    with pytest.raises(CardcpError, match=said):
        fit(backbone, **keys)
