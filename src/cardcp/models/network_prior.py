"""f_φ as one network of any x, such as images or tokens. After training, its outputs are cached."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cardcp.batch import Batch, Features, moved, x_keys
from cardcp.data.cache import Mapped, beside
from cardcp.data.images.collections import Images, Pixels, tensor_pixels
from cardcp.data.images.view import SMALL
from cardcp.data.loaders import InOrder, row_dataloaders
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import UnsuitableError
from cardcp.folds import Folds
from cardcp.models.base import Backbone, MakeTrainer
from cardcp.models.prior import MOST_HELD_OUT, Conditions, OutOfFold, Prior, member_folds
from cardcp.randomness import key_columns, whole_keys
from cardcp.training.hardware import tf32_matmuls
from cardcp.training.recipe import PriorRecipe

if TYPE_CHECKING:
    from cardcp.data.base import Data, Part

KEY = 2  # columns that hold a hash of x
SAMPLE = 4096  # rows that give the features' means and sds
MOST_CHECKED = 8192  # rows that check the order of a trained head's classes


class Standardise(nn.Module):
    """Subtracts the mean and divides by the sd, plus a floor for nearly constant features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def fit(self, x: Tensor) -> None:
        sd = x.std(0)
        self.mean.copy_(x.mean(0))
        self.scale.copy_(sd + 0.1 * sd.mean() + 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale


class NetworkPrior(Prior):
    """`embed` turns x into a row of its hash, outputs, features and intermediate features.

    Those rows are what is cached, and all that `forward` reads.

    Attributes:
        shows: What a denoiser gets as x: the `features`, the `intermediate` features, or small
            images' `pixels`. `mirrored` also gives the features. With `mirrored` or `intermediate`
            and `backbone.mirror`, a classifier adds the logits of the mirror image.
        sha256_keys: Whether images are hashed by SHA-256, as in models of formats 1 and 2. An
            exported graph can only compute the usual hash, which is a weighted sum.
        scale_details: Standardises the intermediate features.
        probe: For a frozen backbone whose own head does not fit, the linear head on its features.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone: Backbone,
        seed: int,
        recipe: PriorRecipe,
        shows: str,
    ) -> None:
        super().__init__(preprocessing.target, None, 0, seed)
        if recipe.members > 1:
            raise UnsuitableError("For this x, f_φ is one network. Leave out model.prior.members.")
        self.recipe, self.backbone = replace(recipe, noise_weighting=0.0), backbone(preprocessing)
        self.widths, self.view = [KEY, *self.backbone.widths], getattr(self.backbone, "view", None)
        self.scale = preprocessing.source.get("tensor_scale")
        self.sha256_keys = preprocessing.source.get("sha256_keys", False)
        small = preprocessing.image and preprocessing.image[1] <= SMALL
        self.shows = shows if self.view and (small or shows != "pixels") else "features"
        *_, features, intermediate = self.widths
        pixels = self.view.channels * self.view.size**2 if self.view else 0
        widths = {"intermediate": intermediate, "features": features, "pixels": pixels}
        self.inputs = widths.get(self.shows, features)
        self.scale_features, self.scale_details = Standardise(features), Standardise(intermediate)
        self.probe = None
        if self.backbone.mode == "frozen" and self.backbone.head == "new":
            self.probe = nn.Linear(features, preprocessing.outputs)
            nn.init.zeros_(self.probe.weight)
        self._fitted: Batch | None = None  # the embedded rows, which `fit` keeps for `out_of_fold`

    def check_weights(self) -> None:
        if self.view:
            super().check_weights()

    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        data.image_view, size, seed = self.view, self.recipe.batch_size, int(self.seed)
        if self.view:
            data.job_ranks.first_then_rest(self.backbone.load_start)
            self._check_head(data)
        else:
            self.backbone.materialise(data.example[0], seed)  # type: ignore[attr-defined]
        if not data.learns:
            return
        folds = self.folds(data)
        if self.backbone.mode != "frozen":
            loaders = data.fold_dataloaders(folds, size, seed)
            self._train(self.backbone, loaders, folds, data, make_trainer)
        self._fitted = rows = self._cached(data, data.ordered_dataloader(), self.embed)
        _, _, features, intermediate = self._parts(rows.x[:SAMPLE])
        self.scale_features.fit(features)
        if self.view:
            self.scale_details.fit(intermediate)
        folds, y = folds.of(rows), self.target.encode(rows.y)
        if self.probe is not None:
            scaled = Mapped(lambda some: self.scale_features(self._parts(some)[2]), rows.x)
            probed = Batch(scaled, y)
            loaders = row_dataloaders(probed, folds, size, seed, data.job_ranks, data.batch_loading)
            self._train(self.probe, loaders, folds, data, make_trainer)
        held_out = folds.unseen(MOST_HELD_OUT)
        self.link.prepare(y)
        self.link.fit(self._f(rows.x[held_out]), rows.y[held_out])
        self._held_out_mirrored(data, folds)  # fill the cache now, for runs that share this f_φ

    def out_of_fold(self, data: "Data") -> OutOfFold:
        data.image_view = self.view
        rows = self._fitted or self._cached(data, data.ordered_dataloader(), self.embed)
        self._fitted, folds = None, self.folds(data).of(rows)
        joined = Mapped(lambda some: torch.cat([self._f(some), self._denoiser_x(some)], -1), rows.x)
        rows = rows._replace(x=joined, y=self.target.encode(rows.y))
        if not self.target.continuous:
            return OutOfFold(rows, folds, self._held_out_mirrored(data, folds))
        own = folds.unseen(MOST_HELD_OUT)  # f_φ's residuals on its training rows are too small
        return OutOfFold(rows.take(own)._replace(weight=None), folds[own])

    def denoiser_folds(self, given: OutOfFold, members: int, seed: int) -> Folds:
        """For classes, hold out what f_φ did. For numbers, split f_φ's held-out rows again."""
        if not self.target.continuous:
            return Folds(given.folds.held_out.expand(members, -1), given.rows.weight)
        return member_folds(given.rows.group.unique(return_inverse=True)[1], members, 0.2, seed)

    def batches(self, data: "Data", part: "Part", batch_size: int) -> Iterable[Batch]:
        """Image files go through the cache, so that later calibrations need not read them."""
        if not isinstance(data.part_rows(part).x, Images):
            return data.predict_dataloader(part, batch_size)
        data.image_view = self.view
        loader = data.ordered_dataloader(part)
        rows = self._cached(data, loader, self.embed)
        x = beside(rows.x, self._cached(data, loader, self.mirrored).x) if self._mirrors else rows.x
        return InOrder(rows._replace(x=Mapped(Features, x)), batch_size, data.job_ranks)

    def encode(self, x: Any) -> Tensor:
        if isinstance(x, Features):
            return super().encode(x.values)
        if isinstance(x, Images) and self.view:
            x = x.pixels(self.view)
        elif self.view:
            x = x.values if isinstance(x, Pixels) else tensor_pixels(x, self.scale, self.view)
        rows = torch.cat([self.embed(x), self.mirrored(x)], 1) if self._mirrors else self.embed(x)
        return super().encode(rows)

    def identity(self, x: Any, encoded: Tensor, rows: int) -> Tensor:
        return encoded[:, :KEY].cpu()

    def embed(self, x: Any) -> Tensor:
        """Return the rows to cache, on the CPU, given an x that the backbone can read."""
        parts = self._run_backbone(x)
        keys = self._pixel_keys(x) if self.view else key_columns(x_keys(x, parts[0].shape[0]))
        pixels = [x.flatten(1).float()] if self.shows == "pixels" else []
        return torch.cat([keys, *parts, *pixels], 1)

    def mirrored(self, pixels: Tensor) -> Tensor:
        """Return the logits and the features of each image's mirror image."""
        return torch.cat(self._run_backbone(pixels.flip(-1))[:2], 1)

    def forward(self, x: Tensor) -> Conditions:
        """Take rows from `encode`. Any mirror image's logits are appended to the denoiser's x."""
        mirrored = [self._f_of_backbone(x[:, sum(self.widths) :])] if self._mirrors else []
        read = torch.cat([self._denoiser_x(x), *mirrored], 1)
        return Conditions(self._f(x), read, self._parts(x)[2])

    @property
    def _mirrors(self) -> bool:
        wanted = self.shows in ("intermediate", "mirrored") and not self.target.continuous
        return wanted and self.backbone.mirror

    def _pixel_keys(self, pixels: Tensor) -> Tensor:
        """Hash each image's pixels. Unlike its features, they are the same on every device."""
        if not self.sha256_keys:
            return key_columns(whole_keys((pixels.flatten(1).float() * 256).long()))
        digests = (hashlib.sha256(image.numpy().tobytes()).digest() for image in pixels)
        return torch.tensor([[*map(int.from_bytes, (d[:3], d[3:6]))] for d in digests]).float()

    def _run_backbone(self, x: Any) -> list[Tensor]:
        device = next(self.backbone.parameters()).device
        with tf32_matmuls(device):
            parts = self.backbone.eval().forward_features(moved(x, device))
        return [part.float().cpu() for part in parts]

    def _cached(
        self, data: "Data", loader: Iterable[Batch], function: Callable[[Any], Tensor]
    ) -> Batch:
        images = loader.rows.x if isinstance(loader, InOrder) else None
        if images and self.view and self.view.ranges is not None:
            images.check(self.view.ranges)
        home = next(self.backbone.parameters()).device
        self.backbone.to(data.job_device)
        name = images and partial(self._cache_name, images, function)
        rows = data.feature_cache.rows(loader, function, name)
        self.backbone.to(home)
        return rows

    def _cache_name(self, images: Images, function: Any) -> str:
        """Hash all that a file of the cache depends on: the weights, the view and the images."""
        network, weights = self.backbone.network, self.backbone.state_dict()
        layout = network.size, network.feature_layers, self.shows == "pixels", [*weights]
        view = asdict(self.backbone.view)
        digest = hashlib.sha256(repr((view, layout, self.sha256_keys)).encode())
        for values in (images.keys, *weights.values()):
            digest.update(values.cpu().numpy().tobytes())
        return f"{function.__name__}-{digest.hexdigest()[:24]}"

    def _held_out_mirrored(self, data: "Data", folds: Folds) -> Tensor | None:
        """Return f for the mirror images of the held-out rows, if the denoiser reads it."""
        if not self._mirrors:
            return None
        loader, rows = data.ordered_dataloader(), folds.unseen(MOST_HELD_OUT)
        if not isinstance(loader, InOrder):
            return self._f_of_backbone(self._cached(data, loader, self.mirrored).x[rows])
        loader = replace(loader, rows=loader.rows.take(rows))
        return self._f_of_backbone(self._cached(data, loader, self.mirrored).x[:])

    def _check_head(self, data: Any) -> None:
        """If the head of a user's file is used as it is, check the order of its classes."""
        part = "train" if data.learns else "calibration"
        frozen_head = self.backbone.head == "own" and self.backbone.mode == "frozen"
        if frozen_head and self.target.classes and len(data.part_rows(part).y):
            rows = self._cached(data, data.ordered_dataloader(part), self.embed)
            rows = rows.take(slice(MOST_CHECKED))
            given = data.collection.head_order is not None
            self.backbone.check_order(self._parts(rows.x)[1], rows.y, self.target.classes, given)

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return the hash, the outputs, the features and the intermediate features."""
        return rows[..., : sum(self.widths)].split(self.widths, -1)

    def _f(self, rows: Tensor) -> Tensor:
        return self._f_of_backbone(rows[..., KEY:])

    @torch.no_grad()
    def _f_of_backbone(self, seen: Tensor) -> Tensor:
        """Return f, given columns that start with the backbone's outputs and its features."""
        outputs, features = seen[..., : sum(self.widths[1:3])].split(self.widths[1:3], -1)
        if self.probe is not None:
            outputs = self.probe(self.scale_features(features))
        return self.link(outputs)

    def _denoiser_x(self, rows: Tensor) -> Tensor:
        _, _, features, intermediate = self._parts(rows)
        if self.shows == "pixels":
            return rows[..., -self.inputs :] / 127.5 - 1
        if self.shows == "intermediate":
            return self.scale_details(intermediate)
        return features if self.view else self.scale_features(features)
