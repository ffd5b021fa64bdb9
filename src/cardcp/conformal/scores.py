"""What a method asks of a score V(x, y), which is large where y is unlike the prediction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from cardcp.conformal.regions import Region
from cardcp.errors import UnsuitableError, check_number
from cardcp.prediction import Task
from cardcp.words import check_word


@dataclass(frozen=True, kw_only=True)
class Score(ABC):
    """The base class of scores, V(x, y). A subclass writes `__call__` and `region`.

    It also sets `task`, such as `"regression"`. Its own fields are the keys under `score`.

    Attributes:
        alpha: The share of misses allowed.
        empty: What becomes of an empty set of classes. `never` scores the top class -∞ before
            calibration, so coverage stays exact. `pad` adds that class afterwards, which
            over-covers. `allow` leaves the set empty.
    """

    alpha: float
    empty: str = "never"
    task: ClassVar[Task]
    needs_distribution: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, below=1)
        check_word("empty", self.empty)

    @abstractmethod
    def __call__(self, prediction: Any, y: Tensor) -> Tensor:
        """Return V(x, y) for each row's own y, shape (n,), in float64."""

    @abstractmethod
    def region(self, prediction: Any, threshold: Tensor) -> Region:
        """Return every y with V(x, y) ≤ threshold, given a threshold per row, shape (n,)."""

    def fallback_features(self, prediction: Any) -> Tensor:
        """Return NCP's Φ(x), shape (n, any), for a prediction that has no features."""
        raise UnsuitableError("method=ncp needs features with this score. Pass some, or use cp.")

    def reduced(self, prediction: Any, y: Tensor) -> Any:
        """Return the part of a batch's prediction that calibration reads, to save memory."""
        return prediction[:]

    def wants_tuning(self, prediction: Any) -> bool:
        """Whether some of these calibration rows should be spent on `tuned`."""
        return False

    def tuned(self, prediction: Any, y: Tensor) -> Self:
        """Return this score with every field set. Given no rows, take fixed defaults."""
        return self
