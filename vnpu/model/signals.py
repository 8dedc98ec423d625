"""Requests to stop: none is lost, and none cuts a clean-up short."""

import contextlib
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Interrupt(KeyboardInterrupt):
    """Unlike its base, it can be referred to weakly."""


_unheeded: list[weakref.ref[_Interrupt]] = []


def interrupt_on(*numbers: int) -> None:
    """Make these raise KeyboardInterrupt. For vnpu's own programs: a library leaves its caller's signals alone.

    Python loses some: in a finalizer, such as that of libvirt's connection, and in a failing int(). So one that is
    thrown away comes again. Code that catches one on purpose calls heed(), or uses until_interrupted().
    """
    for number in numbers:
        signal.signal(number, _raise_interrupt)
    sys.unraisablehook = _report_unless_interrupt


def heed() -> None:
    """The interrupts so far have been acted on."""
    _unheeded.clear()


@contextlib.contextmanager
def until_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        heed()


def _raise_interrupt(number: int, _frame: FrameType | None) -> None:
    raise _watched(_Interrupt(), number)  # In a variable here, its own traceback would keep it alive.


def _watched(interrupt: _Interrupt, number: int) -> _Interrupt:
    def send_again(_frame: FrameType, event: str, _argument: object) -> None:
        if event in ("call", "c_call"):
            sys.setprofile(None)
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    # At the next call: a signal sent from the weak reference's callback would be handled, and lost, in there.
    _unheeded.append(weakref.ref(interrupt, lambda _: sys.setprofile(send_again)))
    return interrupt


def _report_unless_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    if dropped.exc_type is not _Interrupt:
        sys.__unraisablehook__(dropped)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM, so that a second one does not cut the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in STOPPING}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
