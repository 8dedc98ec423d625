"""libvirt's calls, with a time limit and open to signals.

Its bindings wait in C, for ever, and Python handles no signal until they return. So each call gets a thread, which
can be left behind.
"""

import _thread
import functools
import queue
from collections.abc import Callable
from typing import Any

from vnpu.model.errors import NotReady

TIMEOUT = 120.0
# VFIO pins all of a guest's memory, and a saved guest is read back from its file.
_SLOW, _SLOWER_BY = ("create", "destroy", "attachDeviceFlags", "detachDeviceFlags"), 10
_LOCAL = ("name", "UUIDString", "ID")  # These ask no daemon.


def call(function: Callable[..., Any], *arguments: object) -> Any:
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcome.put((function(*arguments), None))
        except BaseException as error:
            outcome.put((None, error))

    limit = TIMEOUT * (_SLOWER_BY if function.__name__ in _SLOW else 1)
    _thread.start_new_thread(work, ())  # A threading.Thread has a finalizer, in which Python would lose a Ctrl-C.
    try:
        result, error = outcome.get(timeout=limit)
    except queue.Empty:
        message = f"libvirt has not answered `{function.__name__}` in {limit:g} s. See its log, or restart it."
        raise NotReady(message) from None
    try:
        if error:
            raise error
    finally:
        del error  # A cycle through this frame would keep the connection open.
    return _wrapped(result)


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_wrapped, value))
    return _Handle(value) if type(value).__module__ == "libvirt" else value


class _Handle:
    """A connection, a domain, or any other object of libvirt's."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._handle, name)
        return functools.partial(call, found) if callable(found) and name not in _LOCAL else found
