"""Requests to stop: none is lost, and none cuts a clean-up short."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT = 0.05


def interrupt_on(*numbers: int) -> None:
    """Make these raise KeyboardInterrupt. For vnpu's own programs: a library leaves its caller's signals alone.

    Python loses some, as in a finalizer or a failing int(), so a timer repeats each until `heed` is called.
    """
    for number in (*numbers, signal.SIGALRM):
        signal.signal(number, _interrupt)
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else sys.__unraisablehook__(lost)


def _interrupt(number: int, _frame: FrameType | None) -> None:
    if number != signal.SIGALRM or sys.exception() is None:  # Else the first is still on its way out.
        signal.setitimer(signal.ITIMER_REAL, _REPEAT, _REPEAT)
        raise KeyboardInterrupt


def heed() -> None:
    """The interrupts so far have been acted on."""
    if signal.getsignal(signal.SIGALRM) is _interrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextlib.contextmanager
def until_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        heed()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM, so that a second one does not cut the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    numbers = [*STOPPING, *[signal.SIGALRM] * (signal.getsignal(signal.SIGALRM) is _interrupt)]
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for waiting in dict.fromkeys(arrived):
            signal.raise_signal(waiting)
