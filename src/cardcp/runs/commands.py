"""The way into a job, whatever started it."""

from collections.abc import Callable

from cardcp.runs import predicting, stages
from cardcp.runs.job import Request
from cardcp.runs.predicting import Written
from cardcp.runs.stages import Outcome
from cardcp.training.hardware import LARGE_TABLE, Hardware, threads

COMMANDS: dict[str, Callable[[Request, Hardware], Outcome | Written | None]] = {
    "train": stages.train,
    "calibrate": stages.calibrate,
    "evaluate": stages.evaluate,
    "predict": predicting.predict,
}


def execute(command: str, request: Request, hardware: Hardware) -> Outcome | Written | None:
    """Do this rank's part of a job. Only the first returns anything."""
    with threads(hardware.threads_for(LARGE_TABLE)):  # until the data proves to be small
        return COMMANDS[command](request, hardware)
