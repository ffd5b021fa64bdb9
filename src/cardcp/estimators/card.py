"""CARD as scikit-learn estimators. Shapes: n rows, d targets, C classes, N draws."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cardcp.conformal.regions import Intervals
from cardcp.errors import CardcpError
from cardcp.estimators.base import CardEstimator
from cardcp.estimators.fitted import Fitted
from cardcp.estimators.inputs import as_labels, as_numbers
from cardcp.metrics.classification import piw, t_test
from cardcp.prediction import ClassDraws, ClassPrediction, Distribution, NumberPrediction
from cardcp.runs.catalogue import Catalogue
from cardcp.runs.deployed import Deployed, probabilities

Array = NDArray[Any]


class CARDRegressor(RegressorMixin, CardEstimator):  # type: ignore[misc]
    """Learns the whole distribution p(y | x). `CardEstimator` describes the arguments.

    Results have an axis d if the y of `fit` had one, and intervals if it had several columns.
    """

    _task = "regression"

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all the rows. `y` has shape (n,) or (n, d)."""
        self._fit(X, y, as_numbers(y), None)
        return self

    def predict(self, X: Any) -> Array:
        """Return the mean, shape (n,) or (n, d)."""
        return self._shaped(self._each(X, lambda prediction: prediction.mean))

    def sample(self, X: Any, n_samples: int = 1000) -> Array:
        """Return independent draws, shape (n, N) or (n, N, d)."""
        count = _at_least_two(n_samples)
        draws = self._each(X, lambda prediction: _distribution(prediction).draws, count)
        return self._shaped(draws[:, :n_samples])

    def predict_quantiles(self, X: Any, quantiles: Sequence[float]) -> Array:
        """Return the model's own quantiles, which are not calibrated: (n, q) or (n, q, d)."""
        levels = torch.from_numpy(np.array(quantiles, np.float64, ndmin=1))
        if levels.ndim > 1 or not len(levels) or not ((levels > 0) & (levels < 1)).all():
            raise CardcpError(f"quantiles is {quantiles}. Give numbers above 0 and below 1.")
        return self._shaped(self._each(X, lambda some: _distribution(some).quantiles(levels)))

    def log_prob(self, X: Any, y: Any) -> Array:
        """Return the log of the joint density at each row's y, shape (n,)."""
        x, truth = self._labelled(X, y)
        parts = self._over_rows(x, lambda some, rows: _distribution(some).log_prob(truth[rows]))
        return torch.cat(parts).numpy()

    def predict_interval(self, X: Any) -> Array:
        """Return the calibrated ends, shape (n, 2), or (n, d, 2) for a box that covers jointly."""
        method = self._method()

        def ends(prediction: NumberPrediction) -> Tensor:
            box = method.predict(prediction).hull
            return torch.stack([box.lower, box.upper], -1)

        intervals = self._each(X, ends)
        return intervals[:, 0] if intervals.shape[1] == 1 else intervals

    def predict_region(self, X: Any) -> list[Array]:
        """Return each row's disjoint intervals, shape (m, 2). Only `density` gives several."""
        method = self._method()
        if self._deployed.model.preprocessing.outputs > 1:
            raise CardcpError("A region of several targets is no list of intervals. Use covers.")

        def pieces(prediction: NumberPrediction, _: slice) -> list[Tensor]:
            region = method.predict(prediction)
            if isinstance(region, Intervals):
                return [region.pieces(row) for row in range(len(prediction))]
            return list(torch.stack([region.lower, region.upper], -1))

        return [each.numpy() for part in self._over_rows(self._x(X), pieces) for each in part]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self._fitted.schema.flat else values


class CARDClassifier(ClassifierMixin, CardEstimator):  # type: ignore[misc]
    """Predicts classes, and sets of them. `CardEstimator` describes the arguments."""

    _task = "classification"

    def fit(self, X: Any, y: Any) -> Self:
        """Train on all the rows. The labels, shape (n,), come back as they are given."""
        labels = as_labels(y)
        check_classification_targets(labels)
        classes, places = np.unique(labels, return_inverse=True)
        if len(classes) == 1:
            raise CardcpError(f"y has only one class, {classes[0]}. Add rows of another.")
        self._fit(X, y, places, classes.tolist())
        return self

    @property
    def classes_(self) -> Array:
        """The label of each column of the probabilities, the draws and the sets."""
        check_is_fitted(self)
        return np.array(self._deployed.model.preprocessing.classes)

    def predict(self, X: Any) -> Array:
        """Return the labels, shape (n,)."""
        places = self._each(X, lambda prediction: prediction.label)
        return self.classes_[places]

    def predict_proba(self, X: Any) -> Array:
        """Return shape (n, C)."""
        return self._each(X, lambda prediction: probabilities(prediction.logits))

    def predict_set(self, X: Any) -> Array:
        """Return which classes are in each row's calibrated set, shape (n, C)."""
        method = self._method()
        return self._each(X, lambda prediction: method.predict(prediction).members)

    def sample(self, X: Any, n_samples: int = 100) -> Array:
        """Return independent draws of the one-hot label, shape (n, N, C)."""
        count = _at_least_two(n_samples)
        return self._each(X, lambda prediction: _draws(prediction).y0, count)[:, :n_samples]

    def confidence(self, X: Any, n_samples: int = 100, significance: float = 0.05) -> pd.DataFrame:
        """Return the CARD paper's measures of each row's prediction.

        The columns are the `label`, its `probability` and its `piw`, then the `p_value` of the
        t-test between the two most voted classes, and whether it `rejected` their being equal.
        """

        def measures(prediction: ClassPrediction) -> Tensor:
            draws, label = _draws(prediction), prediction.label[:, None]
            own = (each.gather(1, label) for each in (probabilities(prediction.logits), piw(draws)))
            return torch.cat([label, *own, t_test(draws)[:, None]], 1)

        label, probability, width, p_value = self._each(X, measures, n_samples).T
        columns = {"label": self.classes_[label.astype(int)], "probability": probability}
        columns |= {"piw": width, "p_value": p_value, "rejected": p_value < significance}
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)


def restored(folder: Path, calibration: str | None, catalogue: Catalogue) -> CardEstimator:
    """Return the estimator for what `save` or a command stored."""
    deployed = Deployed.open(folder, calibration, catalogue)
    face = CARDClassifier if deployed.model.preprocessing.classes else CARDRegressor
    fitted, arguments = Fitted.open(deployed, folder)
    return face(**arguments)._keep(fitted)


def _at_least_two(n_samples: Any) -> Any:
    """A row's first draw is the same however many follow it."""
    return 2 if n_samples == 1 else n_samples


def _distribution(prediction: NumberPrediction) -> Distribution:
    if prediction.distribution is None:
        raise CardcpError('This model predicts only points. Use model="card".')
    return prediction.distribution


def _draws(prediction: ClassPrediction) -> ClassDraws:
    if prediction.draw is None:
        raise CardcpError('This model makes no draws. Use model="card".')
    return prediction.draw()
