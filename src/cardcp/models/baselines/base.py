"""What the baselines share. As in CARD's paper, their networks have layers of 100 and 50."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from cardcp.batch import Batch
from cardcp.diffusion.samplers import Ancestral
from cardcp.diffusion.sampling import Sampling
from cardcp.folds import Folds
from cardcp.models import budget
from cardcp.models.base import MakeTrainer, Model
from cardcp.prediction import Prediction
from cardcp.training.recipe import PriorRecipe

VALIDATION = Sampling(Ancestral(), 100)  # a baseline reads only the number of draws from it


class Baseline(Model):
    """A model for tables that has no f_φ."""

    scaling = "plain"
    dropout: ClassVar[float] = 0.0
    step_budget: ClassVar[budget.Steps] = budget.ADAM
    recipe: PriorRecipe

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        backbone = {"backbone.kind": "mlp_paper", "backbone.dropout": cls.dropout}
        return budget.table_backbone(data) | backbone | cls.steps(settings, data)

    @classmethod
    def steps(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        return budget.table_steps(settings, data, "prior", cls.step_budget)

    def _train(
        self, module: Any, folds: Folds, data: Any, make_trainer: MakeTrainer, most: int
    ) -> Batch:
        """Train, and return at most `most` held-out rows: x standardised, y in its own units."""
        from cardcp.training.trainer import fit_stage

        loaders = data.fold_dataloaders(folds, self.recipe.batch_size, self.seed)
        fit_stage(module, loaders, folds, self.recipe.epochs, data, make_trainer)
        rows = data.feature_cache.rows(data.ordered_dataloader())
        return rows.take(folds.of(rows).unseen(most))

    def _validate(self, prediction: Prediction, y: Tensor) -> None:
        self.validation_metrics = self.target.validation(prediction, y)
