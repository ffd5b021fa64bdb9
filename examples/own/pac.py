"""A method of one's own: coverage of 1 - alpha for all but a share `delta` of calibration sets."""

import math
from dataclasses import dataclass
from typing import Any

from scipy.stats import binom
from torch import Tensor

import cardcp


@dataclass(kw_only=True)
class Pac(cardcp.Method):
    delta: float = 0.1

    def calibrate(self, prediction: Any, y: Tensor) -> None:
        prediction, y = self.tune_score(prediction, y)
        scores = self.score(prediction, y)
        k = int(binom.ppf(1 - self.delta, len(y), 1 - self.score.alpha)) + 1
        self.state = {
            "q": scores.kthvalue(k).values if k <= len(y) else scores.new_tensor(math.inf)
        }

    def predict(self, prediction: Any) -> Any:
        q = self.state["q"].to(prediction.keys.device)
        return self.score.region(prediction, q.expand(len(prediction)))
