"""f_φ for images: a backbone, which once frozen looks at each image once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cardcp.data.batches import Batches
from cardcp.data.images.collections import Images
from cardcp.data.images.loading import ImageBatches
from cardcp.data.images.view import SMALL
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import UnsuitableError
from cardcp.folds import Folds
from cardcp.models.backbones import ImageBackbone
from cardcp.models.base import Backbone
from cardcp.models.embedding import KEY, Embedder
from cardcp.models.head_order import check_head_order
from cardcp.models.prior import MOST_HELD_OUT, Conditions, OutOfFold, Prior
from cardcp.networks.standardise import Standardise
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import PriorRecipe

if TYPE_CHECKING:
    from cardcp.data.images.base import ImageData

SAMPLE = 4096  # rows that scale the features


class ImagePrior(Prior):
    """`read` turns images into rows of their key, logits, features and intermediate features.

    Attributes:
        shows: What a denoiser gets as x: `intermediate`, `features`, or small images' `pixels`.
        scale_details: Standardises the intermediate features. Stored weights have this name.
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
        self.recipe, large = recipe, preprocessing.image and preprocessing.image[1] > SMALL
        shows = "features" if shows == "pixels" and large else shows
        if self.recipe.members > 1:
            raise UnsuitableError("For images f_φ is one network. Leave out model.prior.members.")
        self.backbone: ImageBackbone = backbone(preprocessing)
        self.shows, self.embedder = shows, Embedder(self.backbone)
        _, _, features, intermediate = self.embedder.widths
        pixels = self.backbone.view.channels * self.backbone.view.size**2
        self.inputs = {"intermediate": intermediate, "features": features, "pixels": pixels}[shows]
        self.scale_features, self.scale_details = Standardise(features), Standardise(intermediate)
        self.probe = None
        if self.backbone.mode == "frozen" and self.backbone.head == "new":
            self.probe = nn.Linear(features, preprocessing.outputs)
            nn.init.zeros_(self.probe.weight)

    def fit(self, data: "ImageData", fitter: Fitter) -> None:
        fitter.ranks.first_then_rest(self.backbone.load_start)
        check_head_order(self.embedder, data, fitter)
        if not data.learns:
            return
        (images, y), folds = data.train_rows, self.folds(data)
        if self.backbone.mode != "frozen":
            self._train_backbone(data, folds, fitter)
        rows = self.embedder(images, fitter)
        _, _, features, intermediate = self._parts(rows[:SAMPLE])
        self.scale_features.fit(features)
        self.scale_details.fit(intermediate)
        if self.probe is not None:
            scaled = _Mapped(rows, lambda some: self.scale_features(self._parts(some)[2]))
            size, seed = self.recipe.batch_size, int(self.seed)
            batches = Batches(scaled, self.target.encode(y), folds, size, seed, fitter.ranks)
            self._train(self.probe, batches, fitter)
        held_out = folds.unseen(MOST_HELD_OUT)
        self.link.prepare(self.target.encode(y))
        self.link.fit(self._outputs(rows[held_out]), y[held_out])
        self._held_out_mirrored(data, fitter)  # so that the cache is whole for runs that share it

    def out_of_fold(self, data: "ImageData", fitter: Fitter) -> OutOfFold:
        (images, y), rows = data.train_rows, self.embedder(data.train_rows.x, fitter)
        if self.shows == "pixels":
            rows = _Beside(rows, self.embedder.pixels(images, fitter))
        joined = _Mapped(rows, lambda some: torch.cat([self._outputs(some), self._x(some)], -1))
        y, folds = self.target.encode(y), self.folds(data)
        if self.target.continuous:  # its errors on the rows that it learned are far too small
            own = folds.unseen(MOST_HELD_OUT)
            return OutOfFold(joined[own], y[own], folds[own])
        return OutOfFold(joined, y, folds, self._held_out_mirrored(data, fitter))

    def read(self, x: Images, fitter: Fitter) -> Any:
        rows = self.embedder(x, fitter)
        if self.shows == "pixels":
            return _Beside(rows, self.embedder.pixels(x, fitter))
        return _Beside(rows, self.embedder.mirrored(x, fitter)) if self._mirrors else rows

    def denoiser_folds(self, data: Any, members: int, seed: int) -> Folds:
        """f_φ knows all other rows by heart. For numbers, a denoiser has only the held-out ones."""
        if self.target.continuous:
            groups = data.groups[self.folds(data).unseen(MOST_HELD_OUT)]
            groups = groups.unique(return_inverse=True)[1]
            return (
                Folds.cross(groups, members, 1, seed)
                if members > 1
                else Folds.single(groups, 0.2, seed)
            )
        return Folds(self.folds(data).held_out.expand(members, -1))

    def identity(self, rows: Tensor) -> Tensor:
        return self._parts(rows)[0]

    def forward(self, x: Tensor) -> Conditions:
        """The logits of any mirror image end the denoiser's x."""
        mirrored = [self._logits(x[:, sum(self.embedder.widths) :])] if self._mirrors else []
        return Conditions(
            self._outputs(x), torch.cat([self._x(x), *mirrored], 1), self._parts(x)[2]
        )

    @property
    def _mirrors(self) -> bool:
        return self.backbone.mirror and self.shows == "intermediate" and not self.target.continuous

    def _held_out_mirrored(self, data: "ImageData", fitter: Fitter) -> Tensor | None:
        images = data.train_rows.x[self.folds(data).unseen(MOST_HELD_OUT)]
        return self._logits(self.embedder.mirrored(images, fitter)[:]) if self._mirrors else None

    def _train_backbone(self, data: "ImageData", folds: Folds, fitter: Fitter) -> None:
        batches = ImageBatches(
            data.train_rows.x,
            self.target.encode(data.train_rows.y),
            folds,
            self.recipe.batch_size,
            int(self.seed),
            fitter.ranks,
            view=self.backbone.view,
            augment=data.augment,
            loading=fitter.hardware.loading,
        )
        self._train(self.backbone, batches, fitter)

    def _train(self, network: nn.Module, batches: Batches, fitter: Fitter) -> None:
        from cardcp.training.prior import PriorModule

        target = self.target
        module = PriorModule(
            network, target.task, 0.0, int(self.seed), target.reach, **self.recipe.optimization
        )
        fitter.fit("Prior", module, batches, self.recipe.epochs)

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return the key, logits, features and intermediate features."""
        widths = self.embedder.widths
        return rows[..., : sum(widths)].split(widths, -1)

    def _outputs(self, rows: Tensor) -> Tensor:
        return self._logits(rows[..., KEY:])

    @torch.no_grad()
    def _logits(self, seen: Tensor) -> Tensor:
        """Take columns that start with the backbone's logits and its features."""
        widths = self.embedder.widths[1:3]
        logits, features = seen[..., : sum(widths)].split(widths, -1)
        if self.probe is not None:
            logits = self.probe(self.scale_features(features))
        return self.link(logits)

    def _x(self, rows: Tensor) -> Tensor:
        _, _, features, intermediate = self._parts(rows)
        if self.shows == "pixels":
            return rows[..., -self.inputs :] / 127.5 - 1
        return self.scale_details(intermediate) if self.shows == "intermediate" else features


@dataclass(frozen=True)
class _Mapped:
    """Rows that pass through a function as they are read."""

    rows: Any
    function: Callable[[Tensor], Tensor]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return self.function(self.rows[rows])


@dataclass(frozen=True)
class _Beside:
    """Two sets of columns of the same rows."""

    left: Any
    right: Any

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return torch.cat([self.left[rows], self.right[rows]], -1)
