"""Stopping on a signal by an exception, so that locks, loggers and ranks are closed in order."""

import signal
import sys
from types import FrameType


class Stopped(BaseException):
    """A signal asked us to stop. Lightning would swallow its own, and exit with 0 on SIGTERM."""

    @property
    def status(self) -> int:
        """The exit status of a process that the signal had killed."""
        return 128 + self.args[0]


def stop_on(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, _stop)


def _stop(number: int, frame: FrameType | None) -> None:
    # SLURM and torchrun may send SIGTERM twice. Only a second Ctrl-C cuts the clean-up short.
    if number == signal.SIGINT or not isinstance(sys.exception(), Stopped):
        raise Stopped(number)
