"""Stopping on a signal by an exception, so that locks, loggers and ranks are closed in order."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SECONDS_TO_REPEAT = 2

_received: list[int] = []


class Stopped(SystemExit):
    """A signal asked us to stop. The exit code is that of a process which it had killed."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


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
        again = threading.Timer(SECONDS_TO_REPEAT, _repeat)
        again.daemon = True
        again.start()
        raise Stopped(number)


def _repeat() -> None:
    """Python drops an exception that a handler raises inside a finaliser."""
    if _received:
        os.kill(os.getpid(), signal.SIGTERM)
