"""A user's torchmetrics `Metric`s. They get the point prediction or the probabilities, and y."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cardcp.errors import CardcpError
from cardcp.words import OUR_METRICS


def checked_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse what is no `Metric`, and a name that one of ours has."""
    from torchmetrics import Metric

    for name, metric in metrics.items():
        if OUR_METRICS.fullmatch(name):
            raise CardcpError(f"The metric name {name} is one of cardcp's own. Choose another.")
        if not isinstance(metric, Metric):
            raise CardcpError(
                f"The metric {name} is {metric!r}. Give a torchmetrics Metric, as in "
                f"+metrics.{name}._target_=torchmetrics.R2Score."
            )
    return dict(metrics)


def update(metric: Any, prediction: Tensor, y: Tensor) -> None:
    """Pass the shapes that torchmetrics expects: no axis for one target, or for a binary task."""
    if prediction.shape[1:] == (1,):
        prediction, y = prediction[:, 0], y.flatten()
    elif prediction.shape[1:] == (2,) and y.ndim == 1 and _is_binary(metric):
        prediction = prediction[:, 1]
    metric.update(prediction, y)


def measured(metrics: Mapping[str, Any], prediction: Tensor, y: Tensor) -> dict[str, float]:
    """Compute each metric on this rank alone. Several values are named `<name>_<index>`."""
    found: dict[str, float] = {}
    for name, metric in metrics.items():
        metric.reset()
        metric.sync_on_compute = metric._to_sync = False
        try:
            update(metric, prediction, y)
            values = metric.compute().flatten().tolist()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise CardcpError(
                f"The metric {name} gives no numbers for predictions of shape "
                f"{tuple(prediction.shape)} and y of shape {tuple(y.shape)}: {error}. Correct its "
                "keys, or choose another."
            ) from error
        names = [name] if len(values) == 1 else [f"{name}_{j}" for j in range(len(values))]
        found |= dict(zip(names, map(float, values), strict=True))
    return found


def _is_binary(metric: Any) -> bool:
    return any(kind.__name__.startswith("Binary") for kind in type(metric).__mro__)
