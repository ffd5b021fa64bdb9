"""Stopping on a signal by an exception, so that locks, loggers and ranks are closed in order."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []


class Stopped(BaseException):
    """A signal asked us to stop. Lightning would swallow its own, and exit with 0 on SIGTERM."""

    @property
    def status(self) -> int:
        """The exit status of a process that the signal had killed."""
        return 128 + self.args[0]


def stop_on(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, _stop)


@contextmanager
def heeding_signals() -> Iterator[None]:
    """End in `Stopped` after a signal, even if a library swallowed it or failed while unwinding."""
    try:
        yield
    finally:
        if _received:
            number = _received[0]
            _received.clear()
            raise Stopped(number)


def _stop(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    # SLURM and torchrun may send SIGTERM twice. Only a second Ctrl-C cuts the clean-up short.
    if number == signal.SIGINT or not isinstance(sys.exception(), Stopped):
        raise Stopped(number)
