"""f_φ for a table: MLPs, with tilings or kriging for numbers, and trees for classes."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cardcp.batch import Batch
from cardcp.conformal.temperature import fit_blend, fit_temperature
from cardcp.data.cache import beside
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import UnsuitableError
from cardcp.folds import Folds
from cardcp.models.base import Backbone, MakeTrainer
from cardcp.models.prior import Conditions, OutOfFold, Prior
from cardcp.networks.kriging import Kriging
from cardcp.networks.tiles import Tiles
from cardcp.networks.trees import Trees
from cardcp.randomness import derive_seed
from cardcp.training.kriging import Sample, fit_kriging
from cardcp.training.recipe import PriorRecipe
from cardcp.training.tiles import fit_tiles

if TYPE_CHECKING:
    from cardcp.data.base import Data

CHUNK = 1024  # rows through the network at once
MOST_OUTPUTS = 2**24  # numbers in memory at once, over all members
TREE_FOLDS = 5
VARIANCE_SCALE = 2.0  # brings the kriging's log variance to the size of a standardised input


class TablePrior(Prior):
    """With kriging, a denoiser also reads its log posterior variance, as the last column of x."""

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, recipe: PriorRecipe
    ) -> None:
        target, inputs = preprocessing.target, preprocessing.inputs
        if not target.continuous:
            recipe = replace(recipe, noise_weighting=0.0, neighbours=0)
        outputs, k = target.outputs * (2 if recipe.noise_weighting else 1), recipe.neighbours
        super().__init__(target, backbone(inputs, outputs, recipe.members), inputs + bool(k), seed)
        self.preprocessing, self.recipe = preprocessing, recipe
        self.kriging = Kriging(inputs, target.outputs, k) if k else None
        tiled = recipe.tiles and target.continuous and recipe.members > 1 and not k
        self.tiles = Tiles(target.outputs) if tiled else None
        boosts = recipe.trees and target.task == "classification" and recipe.members > 1
        self.trees = Trees(TREE_FOLDS, target.outputs) if boosts else None
        self._fitted: tuple[Batch, Tensor] | None = None  # what `fit` keeps for `out_of_fold`

    @property
    def refits(self) -> bool:
        return self.recipe.refit and self.recipe.members == 1

    def check_weights(self) -> None:
        if self.kriging or self.trees:
            part, key = ("Kriging", "neighbours") if self.kriging else ("Boosting", "trees")
            raise UnsuitableError(f"{part} takes no row weights. Leave out model.prior.{key}.")

    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        folds, start = self.folds(data), copy.deepcopy(self.network.state_dict())
        size, seed = self.recipe.batch_size, int(self.seed)
        loaders = data.fold_dataloaders(folds, size, seed)
        best_epoch = self._train(self.network, loaders, folds, data, make_trainer)
        rows = data.feature_cache.rows(data.ordered_dataloader())
        self.link.prepare(self.target.encode(rows.y))
        self._fitted = self._fit_corrections(rows, folds := folds.of(rows))
        unseen = folds.unseen(len(rows.y))
        self.link.fit(self._fitted[1][unseen], rows.y[unseen])
        if self.refits:
            self.network.load_state_dict(start)
            epochs = max(1, best_epoch) if self.recipe.patience else self.recipe.epochs
            recipe = replace(self.recipe, epochs=epochs, patience=None)
            none = Folds.single(data.groups, 0, 0)
            loaders, self._fitted = data.fold_dataloaders(none, size, seed), None
            self._train(self.network, loaders, none, data, make_trainer, recipe, "refit")

    def out_of_fold(self, data: "Data") -> OutOfFold:
        if self._fitted is None:
            rows = data.feature_cache.rows(data.ordered_dataloader())
            self._fitted = self._fit_corrections(rows, self.folds(data).of(rows))
        (rows, outputs), self._fitted = self._fitted, None
        rows = rows._replace(x=beside(self.link(outputs), rows.x))
        return OutOfFold(rows, self.folds(data).of(rows))

    def encode(self, rows: Tensor) -> Tensor:
        return super().encode(self.preprocessing.encode_x(rows))

    def forward(self, x: Tensor) -> Conditions:
        hidden = self.network.features(x)
        outputs = self._head(hidden).mean(0)
        if self.kriging:
            outputs, log_variance = self.kriging(x, outputs)
            x = torch.cat([x, log_variance / VARIANCE_SCALE], 1)
        if self.tiles:
            outputs = self.tiles(x, outputs)
        if self.trees:
            outputs = self.trees.blended(outputs, self.trees(x).mean(0))
        return Conditions(self.link(outputs), x, hidden[0])

    def _fit_corrections(self, rows: Batch, folds: Folds) -> tuple[Batch, Tensor]:
        """Return the rows as a denoiser reads them, and f_φ's out-of-fold outputs.

        Unless f_φ is trained already, this also fits the tilings, the kriging or the trees.
        """
        rows, combined = rows._replace(y=self.target.encode(rows.y)), self.target.out_of_fold
        x, y = rows.x, rows.y
        if not self.kriging and not self.tiles:
            size = max(1, MOST_OUTPUTS // (self.recipe.members * self.target.outputs))
            chunks = [slice(start, start + size) for start in range(0, len(y), size)]
            outputs = torch.cat([combined(self._members(x, i), y[i], folds[i]) for i in chunks])
            return rows, self._with_trees(self.trees, outputs, rows) if self.trees else outputs
        x, members = x[:], self._members(x, slice(None))
        usual, reach = folds.average(members), y.new_tensor(self.target.reach or torch.inf)
        y = y.where((y - usual).abs() < reach, usual)  # a wild error would spread to nearby rows
        if self.kriging:
            sample = Sample(x, y, members, folds, rows.group)
            members, log_variance, kernel = fit_kriging(sample, self.kriging.k, int(self.seed))
            if kernel and not self.trained:
                self.kriging.keep(kernel, x, y, sample.g.mean(0))
            x = torch.cat([x, log_variance / VARIANCE_SCALE], 1)
        else:
            tiles, members = fit_tiles(x, y, members, folds, int(self.seed))
            self.tiles = self.tiles if self.trained else tiles
        return rows._replace(x=x), combined(self.link.bounded(members), y, folds)

    def _with_trees(self, trees: Trees, outputs: Tensor, rows: Batch) -> Tensor:
        """Blend the networks' and trees' out-of-fold logits. Unless `trained`, fit the trees."""
        x, y, seed = rows.x[:], rows.y, derive_seed(int(self.seed), "trees")
        folds = Folds.cross(rows.group, TREE_FOLDS, 1, seed)
        if not self.trained:
            trees.fit(x, y, folds.held_out, torch.Generator().manual_seed(seed))
        own = folds.average(torch.cat([trees(some) for some in x.split(CHUNK)], 1))
        if not self.trained:
            temperature = fit_temperature(lambda t: outputs / t, y)
            first, second = fit_blend(outputs / temperature, [own], y)
            trees.weights.copy_(torch.tensor([first / temperature, second]))
        return trees.blended(outputs, own)

    @torch.no_grad()
    def _members(self, x: Any, rows: slice) -> Tensor:
        """Return every member's outputs on some rows, shape (K, n, d). x may be on disk."""
        chunks = torch.arange(*rows.indices(len(x))).split(CHUNK)
        outputs = torch.empty(self.recipe.members, sum(map(len, chunks)), self.target.outputs)
        for chunk, place in zip(chunks, outputs.split(CHUNK, 1), strict=True):
            place.copy_(self._head(self.network.features(x[chunk])))
        return outputs

    def _head(self, hidden: Tensor) -> Tensor:
        return self.link.bounded(self.network.head(hidden)[..., : self.target.outputs])
