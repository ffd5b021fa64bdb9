"""Metrics of a prediction: pure functions in the submodules, and torchmetrics classes over them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cardcp.metrics.modules import CRPS, PICP, QICE, Coverage, EnergyScore, SetSize

__all__ = ["CRPS", "PICP", "QICE", "Coverage", "EnergyScore", "SetSize"]


def __getattr__(name: str) -> Any:
    """Import torchmetrics only when a class is asked for: it takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'cardcp.metrics' has no attribute {name!r}")
    return getattr(import_module("cardcp.metrics.modules"), name)
