"""`model=prior`: f_φ alone."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cardcp.data.preprocessing import Preprocessing
from cardcp.diffusion.sampling import Sampling
from cardcp.models import budget
from cardcp.models.base import MOST_VALIDATED, Backbone, Model
from cardcp.models.estimator_prior import EstimatorPrior
from cardcp.models.image_prior import ImagePrior
from cardcp.models.learner import Learner
from cardcp.models.prior import Prior
from cardcp.models.table_prior import TablePrior
from cardcp.prediction import Prediction
from cardcp.targets import TARGETS
from cardcp.training.fitter import Fitter
from cardcp.training.recipe import PriorRecipe


class PriorOnly(Model):
    """For regression it is a point predictor."""

    tasks = tuple(TARGETS)
    gives_distribution = False
    reads_images = True

    def __init__(
        self, preprocessing: Preprocessing, backbone: Backbone, seed: int, prior: Mapping[str, Any]
    ) -> None:
        super().__init__(preprocessing, backbone, seed)
        self.prior = new_prior(preprocessing, backbone, seed, prior, "intermediate")

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        own = data.preprocessing.target.recipe(settings, len(data.train_rows.y))
        return budget.prior(settings, data) | own

    def fit(self, data: Any, fitter: Fitter) -> None:
        prior, target = self.prior, self.prior.target
        prior.fit_once(data, fitter)
        if data.learns:
            rows = prior.out_of_fold(data, fitter)
            x, f, y, _ = rows.held_out(rows.folds, target.outputs).take(slice(MOST_VALIDATED))
            prediction = prior.link.prediction(f, self._keys(x), None)
            self.validation_metrics = target.validation(prediction, target.decode(y))

    def check_weights(self) -> None:
        self.prior.check_weights()

    def read(self, x: Any, fitter: Fitter) -> Any:
        return self.prior.read(x, fitter)

    def predict(self, x: Tensor, sampling: Sampling) -> Prediction:
        return self.prior.predict(x, self._keys)[0]


def new_prior(
    preprocessing: Preprocessing, backbone: Backbone, seed: int, keys: Mapping[str, Any], shows: str
) -> Prior:
    """Return the f_φ for this kind of input. `shows` is a denoiser's `image_input`."""
    if isinstance(backbone, Learner):
        return EstimatorPrior(preprocessing, backbone, seed, PriorRecipe.of(keys))
    if preprocessing.image:
        return ImagePrior(preprocessing, backbone, seed, PriorRecipe.of(keys), shows)
    return TablePrior(preprocessing, backbone, seed, PriorRecipe.of(keys))
