"""Requests to stop: none is lost, and none cuts a clean-up short."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


def interrupt_on(*numbers: int) -> None:
    """Make these act as Ctrl-C does. For vnpu's own programs: a library leaves its caller's signals alone."""
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _keep_interrupt


def _keep_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised in a finalizer, and libvirt's waits for the daemon, so signals do land there."""
    if not issubclass(dropped.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(dropped)
        return

    def interrupt_next_call(_frame: FrameType, event: str, _argument: object) -> None:
        if event in ("call", "c_call"):
            raise KeyboardInterrupt  # This also unsets the profiler.

    sys.setprofile(interrupt_next_call)  # The signal, if sent again from here, would be handled and dropped here.


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM, so that a second one does not cut the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
