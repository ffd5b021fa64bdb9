"""What a calibrator asks of a score V(x, y), which is large where y is unlike the prediction."""

from typing import Any, ClassVar, Protocol

from torch import Tensor

from cardcp.conformal.regions import Region
from cardcp.prediction import Task

EMPTY_RULES = ("never", "pad", "allow")


class Score(Protocol):
    """A score is built as `cls(alpha=..., empty=..., **the keys under score)`."""

    task: ClassVar[Task]
    needs_distribution: ClassVar[bool]

    def __call__(self, prediction: Any, y: Tensor) -> Tensor:
        """Return V(x, y) for each row's own y, shape (n,)."""

    def region(self, prediction: Any, threshold: Tensor) -> Region:
        """Return every y with V(x, y) ≤ threshold, given a threshold per row, shape (n,)."""
