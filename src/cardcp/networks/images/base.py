"""What every network for images does around its body: preprocessing, and reading out features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

WIDEST_DETAILS = 2048  # beyond this, a feature map is averaged whole and not by quarters


class Sight(NamedTuple):
    """What a network makes of n images.

    Attributes:
        logits: Shape (n, C).
        features: Φ(x), which the head reads, shape (n, any).
        details: Averages of two earlier feature maps, which the head does not see, shape (n, any).
    """

    logits: Tensor
    features: Tensor
    details: Tensor


@dataclass(frozen=True)
class Intake:
    """How a body wants its images: the share of the shorter side, the filter, and the scaling."""

    crop: float = 0.875
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.5,)


class Publication(NamedTuple):
    """The image size and classes of published weights, and keys that will always mean these."""

    size: int
    outputs: int
    keys: dict[str, Any]


class ImageNetwork(nn.Module):
    """Built as `cls(channels, outputs, size, **its own keys)`. It reads bytes of any one size.

    A subclass hands over a body. Unless it overrides `run`, the body's children run in order, and
    the last is the head.

    Attributes:
        taps: The names of the modules whose outputs give the details.
        head_name: That of the last linear layer.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, body: Any, size: int, intake: Intake, taps: Sequence[str], head_name: str = "fc"
    ) -> None:
        super().__init__()
        self.body, self.size, self.intake = body, size, intake
        self.taps, self.head_name = taps, head_name
        self.register_buffer("mean", 255 * torch.tensor(intake.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(intake.std).view(-1, 1, 1))
        self.body.to(memory_format=torch.channels_last)

    @classmethod
    def publication(cls, **keys: Any) -> Publication | None:
        """Return what is known of its `pretrained_weights`, if it has any."""
        return None

    def pretrained_weights(self) -> dict[str, Tensor]:
        """Fetch the body's published weights."""
        raise NotImplementedError

    def run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the features of scaled images."""
        *layers, head = self.body.children()
        for layer in layers:
            x = layer(x)
        features = x.mean((2, 3)) if x.ndim == 4 else x
        return head(features), features

    def forward(self, pixels: Tensor) -> Tensor:
        """Return logits, shape (K, B, C), for pixels of shape (K, B, channels, S, S)."""
        return self.run(self._scaled(pixels.flatten(0, 1)))[0].unflatten(0, pixels.shape[:2])

    @torch.no_grad()
    def see(self, pixels: Tensor) -> Sight:
        maps: list[Tensor] = []
        hooks = [
            self.body.get_submodule(name).register_forward_hook(
                lambda _, __, output: maps.append(_quarters(output))
            )
            for name in self.taps
        ]
        try:
            logits, features = self.run(self._scaled(pixels))
        finally:
            for hook in hooks:
                hook.remove()
        if sum(each[0].numel() for each in maps) > WIDEST_DETAILS:
            maps = [each.mean(2) for each in maps]
        return Sight(logits, features, torch.cat([m.flatten(1) for m in maps or [features]], 1))

    def _scaled(self, pixels: Tensor) -> Tensor:
        """Three means turn a grey image into a colour one."""
        x = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return x if x.shape[-1] == self.size else interpolate(x, self.size, mode="bilinear")


def _quarters(output: Any) -> Tensor:
    """Average a square feature map by quarters, or a transformer's tokens whole: (n, C, 4 or 1)."""
    output = output if isinstance(output, Tensor) else output[0]
    if output.ndim == 3:
        return output.mean(1)[..., None]
    channels_first = output.shape[2] == output.shape[3]
    return adaptive_avg_pool2d(output if channels_first else output.movedim(3, 1), 2).flatten(2)
