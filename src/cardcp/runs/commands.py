"""The way into a job, whatever started it."""

import os

import torch

from cardcp.errors import check_count
from cardcp.runs import stages
from cardcp.runs.job import Request
from cardcp.runs.stages import Outcome


def execute(command: str, request: Request) -> Outcome | None:
    """Do one job of `train`, `calibrate`, `evaluate` or `predict`. Only its first rank answers."""
    threads = check_count("trainer.threads", request.settings["trainer"]["threads"])
    torch.set_num_threads(max(1, min(threads, (os.cpu_count() or 1) // request.workers)))
    return getattr(stages, command)(request)
