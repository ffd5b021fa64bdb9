"""`method=cp`: split conformal prediction, with one threshold for all rows."""

import warnings

from torch import Tensor

from cardcp.conformal.regions import Region
from cardcp.conformal.scores import Score
from cardcp.conformal.threshold import rows_needed, threshold
from cardcp.errors import CardcpWarning
from cardcp.prediction import Prediction


class SplitCP:
    """Covers a new row with probability at least 1 - alpha, if it is like the calibration rows.

    Attributes:
        state: All that calibration learned, which is what is saved.
    """

    def __init__(self, score: Score, alpha: float) -> None:
        self.score, self.alpha = score, alpha
        self.state: dict[str, Tensor] = {}

    def calibrate(self, prediction: Prediction, y: Tensor) -> None:
        """Set the threshold on rows that the model has never seen."""
        if len(y) < rows_needed(self.alpha):
            warnings.warn(
                f"alpha={self.alpha} needs at least {rows_needed(self.alpha)} calibration rows, "
                f"and there are {len(y)}, so every value of y is kept. Add rows, or raise alpha.",
                CardcpWarning,
                stacklevel=2,
            )
        self.state = {"threshold": threshold(self.score(prediction, y), self.alpha)}

    def predict(self, prediction: Prediction) -> Region:
        return self.score.region(prediction, self.state["threshold"].expand(len(prediction.keys)))
