"""`model=prior`: f_φ alone."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cardcp.batch import Batch
from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.models import budget
from cardcp.models.base import MOST_VALIDATED, Backbone, MakeTrainer, Model
from cardcp.models.estimator_prior import EstimatorPrior
from cardcp.models.learner import Learner
from cardcp.models.network_prior import NetworkPrior
from cardcp.models.prior import Prior
from cardcp.models.series_prior import SeriesPrior
from cardcp.models.table_prior import TablePrior
from cardcp.prediction import Prediction
from cardcp.training.recipe import PriorRecipe

if TYPE_CHECKING:
    from cardcp.data.base import Data, Part

PRIORS: dict[str, Any] = {"images": NetworkPrior, "tensors": NetworkPrior, "series": SeriesPrior}


class PriorOnly(Model):
    """Predicts with f_φ and no diffusion, so for numbers it gives a mean and no distribution."""

    tasks = ("regression", "classification", "multilabel")
    gives_distribution = False
    reads_any_x = True

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, prior: Mapping[str, Any]
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.prior = new_prior(preprocessing, backbone, seed, prior, "intermediate")

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        own = data.preprocessing.target.recipe(settings, data.training_size)
        return budget.prior(settings, data) | own

    def fit(self, data: "Data", make_trainer: MakeTrainer) -> None:
        prior, target = self.prior, self.prior.target
        prior.fit_once(data, make_trainer)
        if data.learns:
            rows = prior.out_of_fold(data)
            x, f, y, _ = rows.held_out(rows.folds, target.outputs).take(slice(MOST_VALIDATED))
            prediction = prior.link.prediction(f, self._keys(x), None)
            self.validation_metrics = target.validation(prediction, target.decode(y))

    def check_weights(self) -> None:
        self.prior.check_weights()

    def batches(self, data: "Data", part: "Part", batch_size: int) -> Iterable[Batch]:
        return self.prior.batches(data, part, batch_size)

    def predict(self, x: Any, sampling: Sampling) -> Prediction:
        return self.prior.predict(x, self._keys)[0]


def new_prior(
    preprocessing: Preprocessing, backbone: Backbone, seed: int, keys: Mapping[str, Any], shows: str
) -> Prior:
    """Return the f_φ for this kind of input. `shows` is a denoiser's `image_input`."""
    recipe = PriorRecipe.of(keys)
    if isinstance(backbone, Learner):
        return EstimatorPrior(preprocessing, backbone, seed, recipe)
    if preprocessing.features:
        return TablePrior(preprocessing, backbone, seed, recipe)
    return PRIORS[preprocessing.form](preprocessing, backbone, seed, recipe, shows)
