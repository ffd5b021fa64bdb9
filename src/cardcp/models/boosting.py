"""`prior=lightgbm` and `prior=catboost`: the library's regressor or classifier, by the task."""

from importlib import import_module
from typing import Any

import torch

from cardcp.errors import CardcpError


def lightgbm(task: str, **parameters: Any) -> Any:
    usual = {"verbose": -1, "n_jobs": torch.get_num_threads()}
    return _class("lightgbm", "LGBM", task)(**usual | parameters)


def catboost(task: str, **parameters: Any) -> Any:
    usual = {"verbose": 0, "thread_count": torch.get_num_threads(), "allow_writing_files": False}
    return _class("catboost", "CatBoost", task)(**usual | parameters)


def _class(package: str, prefix: str, task: str) -> Any:
    try:
        module = import_module(package)
    except ImportError as error:
        raise CardcpError(f"prior={package} needs that package: pip install {package}") from error
    return getattr(module, prefix + ("Regressor" if task == "regression" else "Classifier"))
