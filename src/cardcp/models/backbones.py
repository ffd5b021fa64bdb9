"""A backbone for images: its starting weights, and which of its head's outputs are the classes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cardcp.data.images.imagenet import from_imagenet
from cardcp.data.images.view import SMALL, View
from cardcp.data.label_order import label_misfit
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import CardcpError, check_count, warn
from cardcp.models.weights import file_digest, saved_weights, starting_weights
from cardcp.networks.images.base import BackboneOutput, ImageNetwork
from cardcp.networks.images.custom import Custom
from cardcp.words import check_word

if TYPE_CHECKING:
    from cardcp.data.images.base import Collection

IMAGENET = 1000  # classes
SHARED_KEYS = ("weights", "sha256", "mode", "head", "size", "mirror")
ZOOM = 4  # the most by which small images are enlarged for a pretrained network
FEWEST_TO_FINETUNE = 2000  # images. With fewer, a new head on frozen features does better


class ImageBackbone(nn.Module):
    """Gives the target's outputs: logits of the data's classes or labels, or means.

    Attributes:
        weights: `none`, `pretrained` or a file.
        mode: `scratch`, `finetune` or `frozen`.
        head: `own` if the weights' head has the data's classes, `imagenet` if it has them among
            ImageNet's, and else `new`.
        mirror: Whether it also reads held-out and new images mirrored.
        columns: Each class's place among the head's outputs.
    """

    def __init__(
        self,
        cls: Callable[..., nn.Module],
        preprocessing: Preprocessing,
        /,
        *,
        weights: str,
        sha256: str | None,
        mode: str,
        head: str,
        size: int,
        mirror: bool | None,
        **keys: Any,
    ) -> None:
        super().__init__()
        assert preprocessing.image
        (channels, side), classes = preprocessing.image, preprocessing.classes or ()
        self.weights, self.sha256, self.mode, self.head = weights, sha256, mode, head
        self.mirror = bool(mirror)
        outputs = IMAGENET if head == "imagenet" else preprocessing.outputs
        self.network = _network_class(cls)(channels, outputs, size, **keys)
        source, config = preprocessing.source, self.network.input_config
        columns = imagenet_columns(classes) if head == "imagenet" else range(outputs)
        if sha256 and head != "new" and len(order := source.get("head_order") or ()) == outputs:
            columns = [order.index(name) for name in classes]
        self.columns = nn.Buffer(torch.tensor(columns))
        if source.get("crop_mode") == "whole":  # a crop could cut off what a number depends on
            config = replace(config, crop=1.0, crop_mode="border")
        view = partial(
            View,
            crop_mode=config.crop_mode if source.get("crop_mode") else "center",
            fill=[round(255 * mean) for mean in config.mean],
            ranges=source.get("ranges"),
        )
        if side <= SMALL:  # small images are not cropped. The network enlarges them if need be
            self.view = view(channels, min(size, max(side, 8)))
        else:
            self.view = view(channels, size, config.crop, config.interpolation)

    @property
    def widths(self) -> list[int]:
        """The widths of the logits, the features and the intermediate features."""
        blank = torch.zeros(1, self.view.channels, self.view.size, self.view.size)
        return [part.shape[1] for part in self.eval().forward_features(blank)]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)[..., self.columns]

    def forward_features(self, pixels: Tensor) -> BackboneOutput:
        output = self.network.forward_features(pixels)
        return output._replace(logits=output.logits[:, self.columns])

    def check_order(self, logits: Tensor, y: Tensor, classes: Sequence[Any], given: bool) -> None:
        """Raise if the head fits far better in another class order. If one was `given`, warn."""
        columns = self.columns.cpu()
        order = columns.argsort()  # the class of each of the head's outputs
        names = [classes[i] for i in order.tolist()]
        if misfit := label_misfit(logits[:, order], columns[y], names):
            message = f"{misfit} Set data.classes to the order that {self.weights} trained in."
            if not given:
                raise CardcpError(message)
            warn(message)

    def load_start(self) -> None:
        """Load the starting weights. A new head starts at zero, so that it disturbs them least."""
        if self.weights == "none":
            return
        if self.sha256 is not None and file_digest(Path(self.weights)) != self.sha256:
            raise CardcpError(f"{self.weights} has changed. Train again with overwrite=true.")
        state, own = starting_weights(self.network, self.weights), self.network.body.state_dict()
        for name in self.network.mismatches(state, head=self.head != "new"):
            fault = f"has shape {tuple(state[name].shape)}" if name in state else "is missing"
            raise CardcpError(
                f"{self.weights} does not fit this backbone: {name}, of shape "
                f"{tuple(own[name].shape)}, {fault}. Choose the backbone that it was saved from."
            )
        for name, value in own.items():
            if self.head == "new" and self.network.in_head(name):
                is_last = value.ndim and len(value) == len(self.columns)
                state[name] = torch.zeros_like(value) if is_last else state.get(name, value)
            elif name.endswith("num_batches_tracked"):
                state[name] = value
        self.network.body.load_state_dict({name: state[name] for name in own})


def resolve_backbone(cls: Any, keys: Mapping[str, Any], found: "Collection") -> dict[str, Any]:
    """Fill in a backbone's null and `auto` keys. `cls` makes an `ImageNetwork` or any module."""
    (channels, side), classes = found.shape, found.classes
    weights = "none" if keys["mode"] == "scratch" else str(keys["weights"])
    own = {key: value for key, value in keys.items() if key not in SHARED_KEYS}
    published = cls.pretrained_info(**own) if _network_class(cls) is cls else None
    build = partial(_network_class(cls), channels, len(classes), **own)
    size = published.size if published else min(max(side, 8), SMALL)
    size = size if keys["size"] is None else check_count("backbone.size", keys["size"], least=8)

    sha256, outputs = None, None
    if weights == "pretrained":
        if published is None:
            raise CardcpError(
                "This backbone has no pretrained weights. Use backbone=timm, or a file."
            )
        outputs = published.outputs
    elif weights != "none":
        weights = str(Path(weights).expanduser().absolute())
        sha256, network = file_digest(Path(weights)), build(size)
        outputs = len(starting_weights(network, weights).get(f"{network.head_name}.weight", ()))
    if found.new_head:
        head = "new"
    elif outputs == IMAGENET and imagenet_columns(classes):
        head = "imagenet"
    else:
        head = "own" if outputs == len(classes) and sha256 else "new"

    if keys["size"] is None and head == "new" and side <= SMALL:
        size = min(size, ZOOM * max(side, 24))
    elif keys["size"] is None and head != "new" and sha256:
        size = _trained_size(build, network, Path(weights), side)
    mode = _mode(keys["mode"], weights != "none", head != "new", len(found.rows.y))
    shared = weights, sha256, mode, head, size, keys.get("mirror")
    return own | (published.keys if published else {}) | dict(zip(SHARED_KEYS, shared, strict=True))


def imagenet_columns(classes: Sequence[object]) -> list[int]:
    """Return each class's place in a head of ImageNet's classes, or nothing if one is not there."""
    if not from_imagenet(classes):
        return []
    from timm.data.imagenet_info import ImageNetInfo

    places: dict[object, int] = {name: i for i, name in enumerate(ImageNetInfo().label_names())}
    return [places[name] for name in classes] if places.keys() >= set(classes) else []


def _network_class(cls: Any) -> Any:
    return cls if isinstance(cls, type) and issubclass(cls, ImageNetwork) else partial(Custom, cls)


def _trained_size(
    build: Callable[[int], ImageNetwork], network: ImageNetwork, path: Path, side: int
) -> int:
    """Return the network's size, or the images' own if the file's shapes fit only that."""
    saved = saved_weights(network, path)
    if not (resized := [name for name in network.mismatches(saved) if name in saved]):
        return network.size
    with suppress(CardcpError, RuntimeError, AssertionError):  # not every size can be built
        if side <= 2 * network.size and not build(side).mismatches(saved):
            return side
    if not network.mismatches(network.converted(saved)):
        warn(
            f"{path} was trained on another image size than {network.size}, so {resized[0]} is "
            "resized. Its head works best with backbone.size set to the size that it trained on."
        )
    return network.size


def _mode(asked: str, has_weights: bool, head_fits: bool, images: int) -> str:
    check_word("backbone.mode", asked)
    if asked == "auto":
        frozen = head_fits or images < FEWEST_TO_FINETUNE
        return "scratch" if not has_weights else "frozen" if frozen else "finetune"
    if asked != "scratch" and not has_weights:
        raise CardcpError(
            f"backbone.mode={asked} needs weights to start from. Set backbone.weights."
        )
    return asked
