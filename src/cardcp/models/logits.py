"""`model=logits`: an outside classifier, known only by its outputs. `data=logits` implies it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from cardcp.data.class_outputs import ClassOutputs
from cardcp.data.logits import Logits
from cardcp.diffusion.sampling import Sampling
from cardcp.errors import UnsuitableError
from cardcp.models.base import MakeTrainer, Model
from cardcp.prediction import ClassPrediction
from cardcp.randomness import row_keys


class GivenLogits(Model):
    """Returns the logits and the features that each row of x holds."""

    @classmethod
    def automatic(cls, settings: Mapping[str, Any], data: Any) -> dict[str, Any]:
        if not isinstance(data, Logits):
            raise UnsuitableError("model=logits is for data=logits. Use model=card or model=prior.")
        return {}

    def fit(self, data: Any, make_trainer: MakeTrainer) -> None:
        """There is nothing to train."""

    def predict(self, x: Tensor, sampling: Sampling) -> ClassPrediction:
        logits, features = x.tensor_split([self.preprocessing.outputs], 1)
        logits = ClassOutputs.restored(self.preprocessing.source).filled(logits)
        keys = row_keys(logits, self.seed)
        given = features if features.shape[1] else None
        return ClassPrediction(logits, keys, prior_logits=logits, features=given)
