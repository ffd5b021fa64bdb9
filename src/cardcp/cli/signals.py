"""SIGTERM and Ctrl-C raise an exception, so that locks, loggers and ranks are closed in order.

Lightning handles them only while a Trainer runs, and exits with 0 on SIGTERM.
"""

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
    """A signal asked us to stop. The exit code is 128 plus its number."""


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
            raise Stopped(128 + number)


def _stop(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    # SLURM and torchrun may send SIGTERM twice. Only a second Ctrl-C cuts the clean-up short.
    if number == signal.SIGINT or not isinstance(sys.exception(), Stopped):
        again = threading.Timer(SECONDS_TO_REPEAT, _repeat)
        again.daemon = True
        again.start()
        raise Stopped(128 + number)


def _repeat() -> None:
    """Signal again, in case the handler ran in a finaliser, where Python drops exceptions."""
    if _received:
        os.kill(os.getpid(), signal.SIGTERM)
