"""libvirt's calls, with a time limit and open to signals."""

import functools
from collections.abc import Callable
from typing import Any

from vnpu.linux import threads

TIMEOUT = 120.0
# VFIO pins all of a guest's memory, and a saved guest is read back from its file.
_SLOW = {"create", "destroy", "attachDeviceFlags", "detachDeviceFlags", "managedSave", "saveFlags", "restore"}
_SLOW |= {"snapshotCreateXML", "revertToSnapshot", "delete"}
_SLOWER_BY = 30
_DAY = 86400.0  # It may copy terabytes.
_LOCAL = ("name", "UUIDString", "ID")  # These ask no daemon.


def call(function: Callable[..., Any], *arguments: object) -> Any:
    limit = _DAY if function.__name__ == "migrate3" else TIMEOUT * (_SLOWER_BY if function.__name__ in _SLOW else 1)
    complaint = f"libvirt has not answered `{function.__name__}` in {limit:g} s. See its log, or restart it."
    return _wrapped(threads.within(limit, lambda: function(*map(_unwrapped, arguments)), complaint))


def _unwrapped(value: object) -> object:
    return value._handle if isinstance(value, _Handle) else value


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
