"""A prediction and its region as named tensors: what `Predictor` returns, and a graph outputs."""

from typing import Any

from torch import Tensor

from cardcp.conformal.abstain import Answers
from cardcp.conformal.bands import Bands
from cardcp.prediction import NumberPrediction
from cardcp.runs.novelty import Novel


def as_tensors(prediction: Any, region: Any, novel: Novel | None = None) -> dict[str, Tensor]:
    """A forecast also has `path_lower`, `sum_lower`, `max_lower` and so on, for its other bands."""
    if isinstance(prediction, NumberPrediction):
        found, boxes = {"mean": prediction.mean}, {"": region.hull} if region else {}
        if isinstance(region, Bands):
            further = {"path": region.path} | region.summaries
            boxes |= {f"{name}_": box for name, box in further.items()}
        for prefix, box in boxes.items():
            found |= {f"{prefix}lower": box.lower, f"{prefix}upper": box.upper}
    else:
        found = {"probabilities": prediction.probabilities, "label": prediction.label}
        found |= {"set": region.members} if region else {}
    found |= {"accepted": region.accepted} if isinstance(region, Answers) else {}
    return found | ({"novelty": novel.p_value} if novel else {})
