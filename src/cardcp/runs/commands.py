"""Maps each command's name to the function that does its job."""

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
    """Do this rank's part of a job. Only the first rank returns a result."""
    with threads(hardware.threads_for(LARGE_TABLE)):  # until the data proves to be small
        return COMMANDS[command](request, hardware)
