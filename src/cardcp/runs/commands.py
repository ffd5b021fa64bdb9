"""The way into a job, whatever started it."""

from collections.abc import Callable
from dataclasses import replace

from cardcp.progress import silent
from cardcp.runs import predicting, stages
from cardcp.runs.job import Request, keep_quiet
from cardcp.runs.predicting import Written
from cardcp.runs.processes import on_ranks
from cardcp.runs.stages import Outcome
from cardcp.training.hardware import KEYS, LARGE_TABLE, Hardware, threads

COMMANDS: dict[str, Callable[[Request, Hardware], Outcome | Written | None]] = {
    "train": stages.train,
    "calibrate": stages.calibrate,
    "evaluate": stages.evaluate,
    "predict": predicting.predict,
}


def execute(command: str, request: Request) -> Outcome | Written | None:
    """Do one job, on as many ranks as its `trainer` asks for. Only the first returns anything."""
    keys = {key: value for key, value in request.settings["trainer"].items() if key in KEYS}
    quiet = replace(request, progress=silent, explain=keep_quiet)
    with on_ranks(Hardware(**keys), request.workers, _work, command, quiet) as hardware:
        return _work(hardware, command, quiet if hardware.ranks.rank else request)


def _work(hardware: Hardware, command: str, request: Request) -> Outcome | Written | None:
    with threads(hardware.threads_for(LARGE_TABLE)):  # until the data proves to be small
        return COMMANDS[command](request, hardware)
