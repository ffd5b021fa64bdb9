"""What every network for images does around its body: preprocessing, and reading out features."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

WIDEST_INTERMEDIATE = 2048  # beyond this, a feature map is averaged whole and not by quarters


class BackboneOutput(NamedTuple):
    """A network's outputs for n images.

    Attributes:
        logits: Shape (n, C).
        features: Φ(x), which the head reads, shape (n, any).
        intermediate: Averages of two earlier feature maps, shape (n, any).
    """

    logits: Tensor
    features: Tensor
    intermediate: Tensor


@dataclass(frozen=True)
class InputConfig:
    """A body's preprocessing: timm's `crop_pct`, `interpolation`, `mean`, `std` and `crop_mode`."""

    crop: float = 0.875
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.5,)
    crop_mode: str = "center"


class PretrainedInfo(NamedTuple):
    """The image size and class count of published weights, and the keys that pin those weights."""

    size: int
    outputs: int
    keys: dict[str, Any]


class ImageNetwork(nn.Module):
    """Built as `cls(channels, outputs, size, **its own keys)`. It reads pixels from 0 to 255.

    A subclass builds the `body`. Unless it overrides `logits_and_features`, the body's children
    run in order, and the last is the head.

    Attributes:
        feature_layers: The names of the modules whose outputs give the intermediate features.
        head_name: The name of the last linear layer.
    """

    memory_format = torch.channels_last

    def __init__(
        self,
        body: Any,
        size: int,
        input_config: InputConfig,
        feature_layers: Sequence[str],
        head_name: str = "fc",
    ) -> None:
        super().__init__()
        self.body, self.size, self.input_config = body, size, input_config
        self.feature_layers, self.head_name = feature_layers, head_name
        self.mean = nn.Buffer(255 * torch.tensor(input_config.mean).view(-1, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(input_config.std).view(-1, 1, 1))
        self.body.to(memory_format=self.memory_format)

    @classmethod
    def pretrained_info(cls, **keys: Any) -> PretrainedInfo | None:
        """Return what is known of its `pretrained_weights`, if it has any."""
        return None

    def pretrained_weights(self) -> dict[str, Tensor]:
        """Fetch the body's published weights."""
        raise NotImplementedError

    def converted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a file's weights as this body needs them, if they can be made to fit."""
        return state

    def in_head(self, name: str) -> bool:
        return name.startswith(self.head_name)

    def mismatches(self, state: Mapping[str, Tensor], head: bool = False) -> list[str]:
        """Return the names of the body's weights that are missing or have another shape."""
        return [
            name
            for name, value in self.body.state_dict().items()
            if (head or not self.in_head(name)) and not name.endswith("num_batches_tracked")
            if name not in state or state[name].shape != value.shape
        ]

    def logits_and_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the features of scaled images."""
        *layers, head = self.body.children()
        for layer in layers:
            x = layer(x)
        features = x.mean((2, 3)) if x.ndim == 4 else x
        return head(features), features

    def forward(self, pixels: Tensor) -> Tensor:
        """Return logits, shape (n, C), for pixels of shape (n, channels, S, S)."""
        return self.logits_and_features(self._scaled(pixels))[0]

    @torch.no_grad()
    def forward_features(self, pixels: Tensor) -> BackboneOutput:
        maps: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in map(self.body.get_submodule, self.feature_layers):
                hook = layer.register_forward_hook(lambda _, __, out: maps.append(_quarters(out)))
                hooks.enter_context(hook)
            logits, features = self.logits_and_features(self._scaled(pixels))
        if sum(each.shape[1:].numel() for each in maps) > WIDEST_INTERMEDIATE:
            maps = [each.mean(2) for each in maps]
        intermediate = torch.cat([each.flatten(1) for each in maps or [features]], 1)
        return BackboneOutput(logits, features, intermediate)

    def _scaled(self, pixels: Tensor) -> Tensor:
        """Normalise and resize. With three means, a grey image broadcasts to three channels."""
        x = ((pixels - self.mean) / self.std).contiguous(memory_format=self.memory_format)
        return x if x.shape[-1] == self.size else interpolate(x, self.size, mode="bilinear")


def _quarters(output: Any) -> Tensor:
    """Average a square feature map by quarters, or a transformer's tokens whole: (n, C, 4 or 1)."""
    output = output if isinstance(output, Tensor) else output[0]
    if output.ndim == 3:
        return output.mean(1)[..., None]
    channels_first = output.shape[2] == output.shape[3]
    return adaptive_avg_pool2d(output if channels_first else output.movedim(3, 1), 2).flatten(2)
