"""Running a frozen backbone over images once, and caching its outputs.

A cache file is named by a hash of everything that its content depends on: the weights, the
preprocessing and the images' bytes. So it is never stale, and any run may use it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from cardcp.data.disk_rows import DiskRows
from cardcp.data.images.collections import Images
from cardcp.data.images.view import View
from cardcp.models.backbones import ImageBackbone
from cardcp.training.fitter import Fitter
from cardcp.training.hardware import fast_convolutions

KEY = 2  # columns that hold 24 bits each of a hash of the pixels
PIXELS = 64 * 128**2  # through the network at once, on a CPU; a GPU takes eight times as many
FORMAT_1_VIEW = ("channels", "size", "crop", "interpolation")


class Embedder:
    def __init__(self, backbone: ImageBackbone) -> None:
        self.backbone = backbone

    @cached_property
    def widths(self) -> list[int]:
        """Of a row's key, logits, features and intermediate features."""
        view = self.backbone.view
        blank = torch.zeros(1, view.channels, view.size, view.size, dtype=torch.uint8)
        return [KEY, *(part.shape[1] for part in self.backbone.eval().forward_features(blank))]

    def __call__(self, images: Images, fitter: Fitter) -> Any:
        """Return a row for each image: on disk if the fitter has a cache, and else a tensor."""

        def rows(pixels: Tensor) -> Tensor:
            return torch.cat([_keys(pixels), *self._outputs(pixels, fitter)], 1)

        if (ranges := self.backbone.view.ranges) is not None:
            images.check(ranges)
        return self._cached("sight", images, fitter, rows, sum(self.widths))

    def mirrored(self, images: Images, fitter: Fitter) -> Any:
        """Return the logits and features of each image's mirror image, likewise."""

        def rows(pixels: Tensor) -> Tensor:
            return torch.cat(self._outputs(pixels.flip(-1), fitter)[:2], 1)

        return self._cached("mirror", images, fitter, rows, sum(self.widths[1:3]))

    def pixels(self, images: Images, fitter: Fitter) -> Any:
        """Return each image's pixels as a row, likewise."""
        width = self.backbone.view.channels * self.backbone.view.size**2
        return self._cached("pixels", images, fitter, lambda each: each.flatten(1).float(), width)

    def _outputs(self, pixels: Tensor, fitter: Fitter) -> list[Tensor]:
        device = fitter.hardware.device
        with fast_convolutions(device):
            output = (
                self.backbone.to(device)
                .eval()
                .forward_features(pixels.to(device, non_blocking=True))
            )
        return [part.float().cpu() for part in output]

    def _cached(
        self,
        kind: str,
        images: Images,
        fitter: Fitter,
        rows: Callable[[Tensor], Tensor],
        width: int,
    ) -> Any:
        shape, ranks = (len(images), width), fitter.ranks
        if not fitter.caches or not len(images):
            return torch.cat([torch.empty(0, width), *self._chunks(images, fitter, rows)])
        name = ranks.first(lambda: f"{kind}-{self._digest(images)}.npy")

        def find() -> DiskRows | None:
            found = (DiskRows.open(folder / name, shape) for folder in fitter.caches)
            return next((each for each in found if each is not None), None)

        if (known := ranks.first(find)) is not None:
            return known
        file = partial(DiskRows.writing, fitter.caches[0] / name, shape)
        ranks.write(file, self._chunks(images, fitter, rows))
        return ranks.first(find)

    def _chunks(
        self, images: Images, fitter: Fitter, rows: Callable[[Tensor], Tensor]
    ) -> Iterator[Tensor]:
        on_gpu = fitter.hardware.device.type == "cuda"
        size = max(1, min(256, PIXELS * (8 if on_gpu else 1) // self.backbone.network.size**2))
        starts, view = list(fitter.ranks.mine(range(0, len(images), size))), self.backbone.view
        pixels = fitter.hardware.loading.map(partial(_pixels, images, view, size), starts)
        home = self.backbone.columns.device
        with fitter.progress("Features", len(images)) as advance:
            for chunk in fitter.ranks.gathered(map(rows, pixels)):
                advance(len(chunk))
                yield chunk
        self.backbone.to(home)

    def _digest(self, images: Images) -> str:
        network, weights = self.backbone.network, self.backbone.state_dict()
        view = self.backbone.view
        # These words, and leaving out what is as in format 1, keep that format's caches valid.
        plain = ", ".join(f"{key}={getattr(view, key)!r}" for key in FORMAT_1_VIEW)
        described = (
            f"(1, View({plain}), {network.size}, {network.feature_layers!r}, {[*weights]!r})"
        )
        if view.crop_mode != "center":
            described += view.crop_mode
        if view.ranges is not None and {*view.ranges, *images.ranges()} != {"8-bit"}:
            described += json.dumps(view.ranges, sort_keys=True)
        digest = hashlib.sha256(described.encode())
        for values in (images.keys, *weights.values()):
            digest.update(values.cpu().numpy().tobytes())
        return digest.hexdigest()[:24]


def _pixels(images: Images, view: View, count: int, start: int) -> Tensor:
    return images[start : start + count].pixels(view)


def _keys(pixels: Tensor) -> Tensor:
    """An image's random numbers come from its pixels, which no device or batch can change."""
    digests = [hashlib.sha256(image.numpy().tobytes()).digest() for image in pixels]
    return torch.tensor([[int.from_bytes(d[:3]), int.from_bytes(d[3:6])] for d in digests]).float()
