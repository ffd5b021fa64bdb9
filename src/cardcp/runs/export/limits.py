"""The calibrations that cannot be exported, each with the nearest choice that can."""

from collections.abc import Iterator

from cardcp.conformal.abstain import Abstain
from cardcp.conformal.band_methods import BandCP
from cardcp.conformal.base import Method
from cardcp.conformal.builtin import name_of
from cardcp.conformal.methods import Classwise, SplitCP
from cardcp.conformal.number_scores import Density, HighestDensity
from cardcp.errors import CardcpError, UnsuitableError


def refuse(faults: Iterator[tuple[str, str]]) -> None:
    for part, remedy in faults:
        raise UnsuitableError(f"{part} cannot be exported to ONNX. {remedy}.")


def of_method(method: Method | None) -> Iterator[tuple[str, str]]:
    """Yield each part of a calibration that cannot be exported, and the remedy."""
    if method is None:
        raise CardcpError(
            "This model is not calibrated, so it has no sets or intervals to export. Calibrate it "
            "first, on labelled rows that it did not train on."
        )
    is_ours = type(method).__module__.startswith("cardcp.")
    if is_ours and type(method) not in (SplitCP, Classwise, Abstain, BandCP):
        yield f"method={name_of(method)}", "Calibrate with method=cp"
    if method.shift_state or "row_weights" in method.state:
        yield "A calibration with weights or shift", "Calibrate without them, or by segments"
    if isinstance(method.score, Density | HighestDensity):
        yield f"score={name_of(method.score)}", "Calibrate with score=quantile"
    if getattr(method.score, "_learned", None):
        yield "score.recalibration=neighbours", "Calibrate with recalibration=temperature"
