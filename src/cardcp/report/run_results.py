"""All that a report is made from. It comes from a run's files, never from a live model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from cardcp.data.preprocessing import Preprocessing
from cardcp.report.sweep.results import data_label


@dataclass(frozen=True)
class Result:
    """A `metrics.json`, and the columns behind it, with one entry for each test row."""

    name: str
    metrics: Mapping[str, Any]
    rows: Mapping[str, NDArray[Any]]
    fell_back: str | None = None  # why NCP fell back to plain CP, if it did


@dataclass(frozen=True)
class RunResults:
    """A run's config and results. `evaluations` are the model's, with the main one first."""

    config: Mapping[str, Any]
    preprocessing: Preprocessing
    evaluations: list[Result]
    calibrations: list[Result]

    @property
    def title(self) -> str:
        data, model = self.config["data"], self.config["model"]
        rows = self.evaluations[0].metrics.get("input") if self.evaluations else None
        which = f"on {rows}" if rows else f"split {data['split']}"
        return f"{data_label(self.config)}, model {model['kind']}, {which}"

    @property
    def has_prior(self) -> bool:
        """Whether there are metrics of an f_φ. The baselines have none."""
        metrics = self.evaluations[0].metrics
        return any(metrics.get(key) is not None for key in ("prior_rmse", "prior_accuracy"))

    @property
    def model_name(self) -> str | None:
        """What to call the model beside f_φ, or None if it is f_φ alone."""
        kind = self.config["model"]["kind"]
        return {"prior": None, "logits": None, "card": "CARD", "card_paper": "CARD"}.get(kind, kind)
