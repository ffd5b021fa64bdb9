"""CARD as a scikit-learn classifier. Shapes: n rows, C classes or labels, N draws."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from cardcp.conformal.abstain import accepted
from cardcp.data.names import dense, is_default, plain
from cardcp.errors import CardcpError
from cardcp.estimators.base import CardEstimator
from cardcp.estimators.conformal import plain_number
from cardcp.estimators.given import takes_as_dataset
from cardcp.estimators.inputs import as_labels, as_numbers
from cardcp.estimators.trainable import Array, joined
from cardcp.metrics import confidence
from cardcp.prediction import ClassPrediction


class CARDClassifier(ClassifierMixin, CardEstimator):  # type: ignore[misc]
    """Predicts a class or several labels a row. Its arguments are those of `CARDRegressor`."""

    _task = "classification"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Train on all the rows.

        `y` holds a class of any type for each row, shape (n,), or for several labels a row, 0 and 1
        in shape (n, C).

        Args:
            sample_weight: How much each row counts. Only ratios matter, and 0 leaves a row out.
            groups: A label for each row. Validation and the folds keep each group whole.
        """
        if takes_as_dataset(X, y) and (y is None or np.ndim(plain(y)) > 1):
            return self._fit_torch(X, y, sample_weight, groups)
        matrix = np.asarray(plain(y := dense(y)))
        if matrix.ndim == 2 and matrix.shape[1] > 1:
            return self._fit(X, y, as_numbers(y), None, sample_weight, groups)
        labels = as_labels(y)
        check_classification_targets(labels)
        classes, places = np.unique(labels, return_inverse=True)
        if len(classes) == 1:
            raise CardcpError(f"y has only one class, {classes[0]}. Add rows of another.")
        if takes_as_dataset(X, y):
            return self._fit_torch(X, places, sample_weight, groups, classes.tolist())
        return self._fit(X, y, places, classes.tolist(), sample_weight, groups)

    @property
    def classes_(self) -> Array:
        """The label of each column of the probabilities, the draws and the sets.

        With several labels a row they are y's column names, or else 0, 1, ….
        """
        known, names = self.predictor_.model.preprocessing, self._fitted.schema.y_labels
        named = names and not is_default(names)
        return np.array(known.classes or (names if named else range(known.outputs)))

    def predict(self, X: Any) -> Array:
        """Return the classes, (n,), or for several labels the likeliest set as 0 and 1, (n, C)."""
        label = joined(each.label for _, each in self._predictions(self._inputs(X)))
        return self.classes_[label] if label.ndim == 1 else label.astype(np.int64)

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities, shape (n, C), in the order of `classes_`."""
        return joined(each.probabilities for _, each in self._predictions(self._inputs(X)))

    def predict_set(self, X: Any) -> Array:
        """Return which classes are in each row's calibrated set, shape (n, C)."""
        return joined(sets.members for _, sets in self._regions(self._inputs(X)))

    def accepts(self, X: Any) -> Array:
        """Return which rows `method="abstain"` answers, shape (n,). `predict` gives the answers."""
        return joined(accepted(sets) for _, sets in self._regions(self._inputs(X)))

    def sample(self, X: Any, n_samples: int = 100, random_state: Any = None) -> Array:
        """Return draws of the one-hot class, or of whole sets of labels, shape (n, N, C)."""
        return self._sample(X, n_samples, random_state)

    def confidence(self, X: Any, n_samples: int = 100, significance: float = 0.05) -> pd.DataFrame:
        """Return the CARD paper's measures of confidence in each row's predicted class.

        The columns are the `label`, its `probability`, and its `piw`: the width of the central 95%
        interval of the draws for that class. `p_value` is that of the t-test between the two most
        voted classes, and `rejected` is whether it is below `significance`.

        With the default denoiser, the draws are Gaussian around its probabilities. With any other
        they are those of `sample`, and `piw` is NaN where they are all one-hot.
        """
        if not self.predictor_.target.classes:
            raise CardcpError("confidence is for one class a row. Use predict_proba or sample.")
        sampling = replace(self.predictor_.sampling, n_samples=plain_number(n_samples))
        predictor = self.predictor_.replaced(sampling=sampling)
        predictions = self._predictions(self._inputs(X), predictor)
        label, probability, width, p_value = joined(_confidence(p) for _, p in predictions).T
        columns = {"label": self.classes_[label.astype(int)], "probability": probability}
        columns |= {"piw": width, "p_value": p_value, "rejected": p_value < significance}
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)


def _confidence(prediction: ClassPrediction) -> torch.Tensor:
    label, found = prediction.label, confidence.measures(prediction)
    probability = prediction.probabilities.gather(1, label[:, None])[:, 0]
    width = found["label_piw"].where(~found["one_hot"], torch.nan)
    return torch.stack([label, probability, width, found["p_value"]], 1)
