"""The boosting libraries: `prior=lightgbm` and `prior=catboost`, and their own model files."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from cardcp.errors import CardcpError
from cardcp.networks.forest import check_nodes

LIBRARIES = ("lightgbm", "catboost", "xgboost")


def lightgbm(task: str, **parameters: Any) -> Any:
    usual = {"verbose": -1, "n_jobs": torch.get_num_threads()}
    return _class("lightgbm", "LGBM", task)(**usual | parameters)


def catboost(task: str, **parameters: Any) -> Any:
    usual = {"verbose": 0, "thread_count": torch.get_num_threads(), "allow_writing_files": False}
    return _class("catboost", "CatBoost", task)(**usual | parameters)


def library(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise CardcpError(f"This f_φ needs {package}: pip install {package}") from error


def most_threads() -> int | None:
    """Return the limit on LightGBM's and XGBoost's threads: 1 on macOS, and otherwise none.

    There they load a second OpenMP runtime beside torch's, whose worker threads crash the process.
    """
    return 1 if sys.platform == "darwin" else None


def limited_threads() -> AbstractContextManager[Any]:
    """Apply `most_threads` to loading a model, which has no `n_jobs`. Import its library first."""
    return threadpool_limits(most_threads(), "openmp")


def dumps(package: str, estimator: Any) -> bytes:
    """Return a fitted estimator's model in its library's own format."""
    if package == "lightgbm":
        return estimator.booster_.model_to_string().encode()
    with TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")))  # CatBoost ignores the ending
        return path.read_bytes()


def loads(package: str, model: bytes) -> Callable[[Any], Any]:
    """Return the function from X to predictions or probabilities."""
    module, threads = library(package), most_threads() or torch.get_num_threads()
    if package == "catboost":
        own = module.CatBoost().load_model(blob=model)
        kind = "Probability" if len(own.classes_) else "RawFormulaVal"
        return partial(own.predict, prediction_type=kind, thread_count=threads)
    with limited_threads():
        if package == "lightgbm":
            check_lightgbm(model.decode())
            return partial(module.Booster(model_str=model.decode()).predict, num_threads=threads)
        check_xgboost(model)
        return module.Booster({"nthread": threads}, model_file=bytearray(model)).inplace_predict


def check_lightgbm(model: str) -> None:
    """Check a model's node indices, which LightGBM follows blindly. It writes leaf j as -j - 1."""

    def lines(key: str) -> list[list[int]]:
        return [[*map(int, line.split())] for line in re.findall(f"^{key}=(.*)", model, re.M)]

    keys = "left_child", "right_child", "split_feature"
    inputs = lines("max_feature_idx")[0][0] + 1
    for left, right, columns in zip(*map(lines, keys), strict=True):
        splits, children = len(left), torch.tensor([left, right], dtype=torch.int64).T
        children = children.where(children < splits, 2 * splits + 1)
        children = children.where(children >= 0, splits - 1 - children)
        nodes = torch.cat([children, children.new_full((splits + 1, 2), -1)])
        check_nodes(nodes, torch.tensor(columns + [0] * (splits + 1)), inputs)


def check_xgboost(model: bytes) -> None:
    """Check the node indices of a model in XGBoost's JSON format."""
    learner = json.loads(model)["learner"]
    booster, inputs = learner["gradient_booster"], learner["learner_model_param"]["num_feature"]
    for tree in booster.get("gbtree", booster)["model"].get("trees", ()):
        children = torch.tensor([tree["left_children"], tree["right_children"]]).T
        columns = torch.tensor(tree["split_indices"])
        check_nodes(children, columns, int(inputs))


def _class(package: str, prefix: str, task: str) -> Any:
    kind = "Regressor" if task == "regression" else "Classifier"
    return getattr(library(package), prefix + kind)
