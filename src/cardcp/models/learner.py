"""An estimator before it is fitted: what it can read, and how it is cloned and given weights."""

from copy import deepcopy
from dataclasses import dataclass
from inspect import isclass
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from cardcp.models import boosting

CATEGORICAL = ("categorical_features", "categorical_feature", "cat_features", "text_features")


@dataclass(frozen=True)
class Learner:
    """A scikit-learn estimator, which a model gets in place of a backbone.

    Attributes:
        estimator: None in a loaded model that was not given it, which can still predict.
        preset: Whether it is `prior=lightgbm` or `prior=catboost`, which read the encoded inputs.
    """

    estimator: Any
    preset: bool = False

    @property
    def parts(self) -> list[Any]:
        """The estimator, and every one within it."""
        keys = self.estimator.get_params() if hasattr(self.estimator, "get_params") else {}
        return [p for p in (self.estimator, *keys.values()) if hasattr(p, "fit") and not isclass(p)]

    @property
    def frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    @property
    def knows_columns(self) -> bool:
        """Whether it was made for the table's own columns, and so cannot read encoded inputs."""
        return any(
            type(part).__name__ in ("ColumnTransformer", "FrozenEstimator")
            or (package(part) == "sklearn" and get_tags(part).input_tags.categorical)
            or any(np.ndim(part.get_params(deep=False).get(key)) for key in CATEGORICAL)
            for part in self.parts
            if hasattr(part, "get_params")
        )

    @property
    def has_own_code(self) -> bool:
        """Whether some of it is the user's code, which may read any column."""
        return any(
            package(part) not in ("sklearn", *boosting.LIBRARIES)
            or type(part).__name__ == "FunctionTransformer"
            for part in self.parts
        )

    @property
    def reads_encoded_y(self) -> bool:
        """Whether it is a preset with its usual loss. Another loss may need y's own units."""
        keys = self.estimator.get_params() if self.preset else {}
        usual_loss = not keys.get("objective") and keys.get("loss_function") in (None, "RMSE")
        return self.preset and usual_loss

    def new(self, seed: int) -> Any:
        """Return an unfitted copy, with this seed in every `random_state` that is None."""
        new = clone(self.estimator)
        # `clone` shares a FrozenEstimator, and `deepcopy` unwraps one that holds a CatBoost model.
        for_frozen = {
            id(part): FrozenEstimator(deepcopy(part.estimator))
            for part in Learner(new).parts
            if isinstance(part, FrozenEstimator)
        }
        new = deepcopy(new, for_frozen) if for_frozen else new
        keys = new.get_params()
        unseeded = [key for key in keys if key.endswith("random_state") and keys[key] is None]
        for part in Learner(new).parts if boosting.most_threads() else ():
            if package(part) in ("lightgbm", "xgboost"):
                part.set_params(n_jobs=boosting.most_threads())
        return new.set_params(**dict.fromkeys(unseeded, seed % 2**31)) if unseeded else new


def weight_key(estimator: Any) -> str | None:
    """Return the argument of `fit` by which row weights reach the final estimator, if any does."""
    if has_fit_parameter(estimator, "sample_weight") or get_config()["enable_metadata_routing"]:
        return "sample_weight"
    if steps := getattr(estimator, "steps", None):
        return (key := weight_key(steps[-1][1])) and f"{steps[-1][0]}__{key}"
    inner = getattr(estimator, "regressor", getattr(estimator, "estimator", None))
    return weight_key(inner) if hasattr(inner, "fit") else None


def package(estimator: Any) -> str:
    return type(estimator).__module__.partition(".")[0]
