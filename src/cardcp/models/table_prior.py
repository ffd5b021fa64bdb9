"""f_φ for a table: MLPs, with tilings or kriging for numbers, and trees for classes."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cardcp.conformal.temperature import fit_blend, fit_temperature
from cardcp.data.batches import Batches
from cardcp.data.preprocessing import Preprocessing
from cardcp.errors import UnsuitableError
from cardcp.folds import Folds
from cardcp.models.base import Backbone
from cardcp.models.prior import Conditions, OutOfFold, Prior
from cardcp.networks.kriging import Kriging
from cardcp.networks.tiles import Tiles
from cardcp.networks.trees import Trees
from cardcp.randomness import derive_seed
from cardcp.training.fitter import Fitter
from cardcp.training.kriging import Sample, fit_kriging
from cardcp.training.recipe import PriorRecipe
from cardcp.training.tiles import fit_tiles

if TYPE_CHECKING:
    from cardcp.data.tabular import DataModule

CHUNK = 1024  # rows through the network at once
MOST_OUTPUTS = 2**24  # of all members, held at once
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
        self._fitted: tuple[Tensor, Tensor] | None = None  # from `fit` to `out_of_fold`

    @property
    def refits(self) -> bool:
        return self.recipe.refit and self.recipe.members == 1

    def check_weights(self) -> None:
        if self.kriging or self.trees:
            part, key = ("Kriging", "neighbours") if self.kriging else ("Boosting", "trees")
            raise UnsuitableError(f"{part} takes no row weights. Leave out model.prior.{key}.")

    def fit(self, data: "DataModule", fitter: Fitter) -> None:
        folds, start = self.folds(data), copy.deepcopy(self.network.state_dict())
        best_epoch = self._train("prior", "Prior", data, folds, self.recipe, fitter)
        self.link.prepare(data.encoded.y)
        self._fitted, rows = self._held_out_outputs(data), folds.unseen(len(data.groups))
        self.link.fit(self._fitted[0][rows], data.train_rows.y[rows])
        if self.refits:
            self.network.load_state_dict(start)
            epochs = max(1, best_epoch) if self.recipe.patience else self.recipe.epochs
            recipe = replace(self.recipe, epochs=epochs, patience=None)
            every_row = replace(Folds.single(data.groups, 0, 0), weights=data.weights)
            self._train("refit", "Prior, refit", data, every_row, recipe, fitter)
            self._fitted = None

    def out_of_fold(self, data: "DataModule", fitter: Fitter) -> OutOfFold:
        (outputs, x), self._fitted = self._fitted or self._held_out_outputs(data), None
        return OutOfFold(torch.cat([self.link(outputs), x], 1), data.encoded.y, self.folds(data))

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

    def _train(
        self,
        stage: str,
        label: str,
        data: "DataModule",
        folds: Folds,
        recipe: PriorRecipe,
        on: Fitter,
    ) -> int:
        """Return the epoch that validated best."""
        from cardcp.training.prior import PriorModule

        seed, task = int(self.seed), self.target.task
        module = PriorModule(
            self.network,
            task,
            recipe.noise_weighting,
            seed,
            self.target.reach,
            **recipe.optimization,
        )
        module.stage = stage
        batches = Batches(*data.encoded, folds, recipe.batch_size, seed, on.ranks)
        on.fit(label, module, batches, recipe.epochs)
        return int(module.best_epoch)

    def _held_out_outputs(self, data: "DataModule") -> tuple[Tensor, Tensor]:
        """Return the out-of-fold outputs and a denoiser's x. The first call fits a correction."""
        (x, y), folds, combined = data.encoded, self.folds(data), self.target.out_of_fold
        if not self.kriging and not self.tiles:
            size = max(1, MOST_OUTPUTS // (self.recipe.members * self.target.outputs))
            chunks = torch.arange(len(x)).split(size)
            outputs = torch.cat([combined(self._members(x[i]), y[i], folds[i]) for i in chunks])
            return self._with_trees(self.trees, outputs, data) if self.trees else outputs, x
        members, reach = self._members(x), y.new_tensor(self.target.reach or torch.inf)
        usual = folds.average(members)  # a wild error would spread to the rows near it
        y = y.where((y - usual).abs() < reach, usual)
        if self.kriging:
            sample = Sample(x, y, members, folds, data.groups)
            members, log_variance, kernel = fit_kriging(sample, self.kriging.k, int(self.seed))
            if kernel and not self.trained:
                self.kriging.keep(kernel, x, y, sample.g.mean(0))
            x = torch.cat([x, log_variance / VARIANCE_SCALE], 1)
        else:
            tiles, members = fit_tiles(x, y, members, folds, int(self.seed))
            self.tiles = self.tiles if self.trained else tiles
        return combined(self.link.bounded(members), y, folds), x

    def _with_trees(self, trees: Trees, outputs: Tensor, data: "DataModule") -> Tensor:
        """Blend both sets of out-of-fold logits. The first call fits the trees and the weights."""
        (x, y), seed = data.encoded, derive_seed(int(self.seed), "trees")
        folds = Folds.cross(data.groups, TREE_FOLDS, 1, seed)
        if not self.trained:
            trees.fit(x, y, folds.held_out, torch.Generator().manual_seed(seed))
        own = folds.average(torch.cat([trees(rows) for rows in x.split(CHUNK)], 1))
        if not self.trained:
            temperature = fit_temperature(lambda t: outputs / t, y)
            first, second = fit_blend(outputs / temperature, [own], y)
            trees.weights.copy_(torch.tensor([first / temperature, second]))
        return trees.blended(outputs, own)

    @torch.no_grad()
    def _members(self, x: Tensor) -> Tensor:
        """Return every member's outputs, shape (K, n, d)."""
        return torch.cat([self._head(self.network.features(rows)) for rows in x.split(CHUNK)], 1)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.link.bounded(self.network.head(hidden)[..., : self.target.outputs])
