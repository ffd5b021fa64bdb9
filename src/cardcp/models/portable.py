"""Common estimators as plain arrays or their library's model file, which later releases can read.

A conversion is kept only if it reproduces the estimator's own predictions.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse
from scipy.special import expit, softmax

from cardcp.models import boosting
from cardcp.networks.forest import Forest, check_nodes

Step = tuple[str, dict[str, Any]]
"""The name of an operation, and its arrays."""


@dataclass(frozen=True)
class Portable:
    """Applies its steps in turn to an X of `inputs` columns, and gives what `outputs` would."""

    steps: list[Step]
    inputs: int

    def __call__(self, x: Any) -> Any:
        for step in self.functions:
            x = step(x)
        return np.asarray(x, np.float64).reshape(len(x), -1)

    @cached_property
    def functions(self) -> list[Callable[[Any], Any]]:
        """The steps as functions. Making them raises if a stored tree is damaged."""
        return [_function(name, arrays, self.inputs) for name, arrays in self.steps]

    def __getstate__(self) -> dict[str, Any]:
        return {"steps": self.steps, "inputs": self.inputs}


def outputs(estimator: Any, x: Any) -> Any:
    """Return a regressor's predictions or a classifier's probabilities, shape (n, any)."""
    if isinstance(estimator, Portable):
        return estimator(x)
    if hasattr(estimator, "predict_proba") and hasattr(estimator, "classes_"):
        return np.asarray(estimator.predict_proba(x), np.float64)
    if hasattr(estimator, "decision_function"):
        return _softmax(np.asarray(estimator.decision_function(x), np.float64))
    return np.asarray(estimator.predict(x), np.float64).reshape(x.shape[0], -1)


def portable(estimator: Any, x: Any) -> Portable | None:
    """Return the portable form of a fitted estimator, if one agrees with it on these rows."""
    with suppress(Exception):  # another release may have other private attributes
        steps = list(_steps(estimator))
        found, expected = Portable(steps, x.shape[1])(x), outputs(estimator, x.copy())
        tolerance = 1e-4 * expected.std(0)
        for name, link in LINKS.items():
            with np.errstate(all="ignore"):
                own = link(found)
            if own.shape == expected.shape and np.allclose(own, expected, 1e-6, tolerance):
                return Portable([*steps, (name, {})], x.shape[1])
    return None


def _steps(estimator: Any) -> Iterator[Step]:
    """Yield all steps but the last, one of `LINKS`. Raise a LookupError for unknown estimators."""
    e, (library, *modules) = estimator, type(estimator).__module__.split(".")
    name = type(e).__name__ if library == "sklearn" else ""
    if library in boosting.LIBRARIES:
        yield library, {"model": np.frombuffer(boosting.dumps(library, e), np.uint8)}
    elif name == "Pipeline":
        for _, step in e.steps:
            yield from () if step in (None, "passthrough") else _steps(step)
    elif name == "FrozenEstimator" or name.endswith("SearchCV"):
        yield from _steps(e.estimator if name == "FrozenEstimator" else e.best_estimator_)
    elif name == "SimpleImputer" and pd.isna(e.missing_values):
        yield "fill", {"values": e.statistics_.astype(np.float64)}
    elif name in SCALERS and not getattr(e, "clip", False):
        values = {key: value for key, value in SCALERS[name](e).items() if value is not None}
        values = {"centre": 0.0, "scale": 1.0, "times": 1.0, "plus": 0.0} | values
        yield "scale", {key: np.atleast_1d(value) for key, value in values.items()}
    elif name and (modules[0] == "linear_model" or name.startswith("Linear")):
        yield "linear", {"weights": np.atleast_2d(e.coef_), "bias": np.ravel(e.intercept_)}
    elif name.startswith(("DecisionTree", "ExtraTree", "RandomForest")):
        trees = getattr(e, "estimators_", [e])
        yield from [("single", {}), _forest([[_nodes(t, 1 / len(trees))] for t in trees], 0.0)]
    elif name.startswith("GradientBoosting") and e.init in (None, "zero"):
        start = e._raw_predict_init(np.zeros((1, e.n_features_in_), np.float32))
        rounds = [[_nodes(t, e.learning_rate) for t in trees] for trees in e.estimators_]
        yield from [("single", {}), _forest(rounds, start)]
    elif name.startswith("HistGradientBoosting") and e.is_categorical_ is None:
        rounds = [[binned_nodes(t) for t in trees] for trees in e._predictors]
        yield _forest(rounds, e._baseline_prediction)
    else:
        raise LookupError(name)


SCALERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "StandardScaler": lambda e: {"centre": e.mean_ if e.with_mean else None, "scale": e.scale_},
    "RobustScaler": lambda e: {"centre": e.center_, "scale": e.scale_},
    "MaxAbsScaler": lambda e: {"scale": e.scale_},
    "MinMaxScaler": lambda e: {"times": e.scale_, "plus": e.min_},
}


def _nodes(estimator: Any, weight: float) -> dict[str, Any]:
    tree = estimator.tree_
    return {
        "children": np.stack([tree.children_left, tree.children_right], 1),
        "columns": tree.feature,
        "cuts": tree.threshold,
        "gaps_left": tree.missing_go_to_left.astype(bool),
        "values": weight * tree.value.reshape(tree.node_count, -1),
    }


def binned_nodes(tree: Any) -> dict[str, Any]:
    """Return the arrays of one of HistGradientBoosting's trees."""
    nodes = tree.nodes
    children = np.stack([nodes["left"], nodes["right"]], 1).astype(np.int64)
    return {
        "children": np.where(nodes["is_leaf"][:, None], -1, children),
        "columns": nodes["feature_idx"].astype(np.int64),
        "cuts": nodes["num_threshold"],
        "gaps_left": nodes["missing_go_to_left"].astype(bool),
        "values": nodes["value"][:, None],
    }


def _forest(rounds: list[list[dict[str, Any]]], start: Any) -> Step:
    trees = [tree for each in rounds for tree in each]
    arrays = {name: np.concatenate([tree[name] for tree in trees]) for name in trees[0]}
    sizes = np.array([len(tree["cuts"]) for tree in trees])
    roots, children = sizes.cumsum() - sizes, arrays["children"]
    arrays["children"] = np.where(children < 0, -1, children + roots.repeat(sizes)[:, None])
    return "forest", arrays | {"roots": roots.reshape(len(rounds), -1), "start": np.ravel(start)}


def _function(name: str, arrays: dict[str, Any], inputs: int) -> Callable[[Any], Any]:
    if name in boosting.LIBRARIES:
        return boosting.loads(name, arrays["model"].tobytes())
    if name != "forest":
        operation = partial((OPERATIONS | LINKS)[name], **arrays)
        return lambda x: operation(_numbers(x))
    forest = Forest(**{key: torch.tensor(own) for key, own in arrays.items() if key != "start"})
    check_nodes(forest.children, forest.columns, inputs)
    if not 0 <= forest.roots.min() <= forest.roots.max() < len(forest.children):
        raise ValueError("a tree's root does not exist")
    return lambda x: forest(torch.tensor(_numbers(x))).numpy() + arrays["start"]


def _numbers(x: Any) -> Any:
    if isinstance(x, pd.DataFrame):
        return x.to_numpy(np.float64, na_value=np.nan)
    return np.asarray(x.toarray() if issparse(x) else x, np.float64)


def _softmax(scores: Any) -> Any:
    """Return probabilities. A single column of scores is the logit of the second of two classes."""
    scores = scores.reshape(len(scores), -1)
    return softmax(np.c_[np.zeros(len(scores)), scores] if scores.shape[1] == 1 else scores, 1)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "fill": lambda x, values: np.where(np.isnan(x), values, x),
    "scale": lambda x, centre, scale, times, plus: (x - centre) / scale * times + plus,
    "single": lambda x: x.astype(np.float32),  # scikit-learn's trees compare in that precision
    "linear": lambda x, weights, bias: x @ weights.T + bias,
}
LINKS: dict[str, Callable[..., Any]] = {
    "identity": lambda x: x,
    "exp": np.exp,
    "softmax": _softmax,
    "one_versus_rest": lambda x: expit(x) / expit(x).sum(1, keepdims=True),
    "binary": lambda x: np.c_[1 - x, x],
}
