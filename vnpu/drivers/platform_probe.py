"""Asks a platform's driver about one device, through its shim. It is a program of its own, since a driver may crash."""

import ctypes
import json
import sys


class _Device(ctypes.Structure):
    _fields_ = (
        ("memory", ctypes.c_uint64),
        ("model", ctypes.c_char * 256),
        ("address", ctypes.c_char * 32),
        ("selector", ctypes.c_char * 320),
    )


def main(shim: str, index: str, library: str) -> None:
    """The last line that it prints is the answer."""
    device = _Device()
    try:
        probe = ctypes.CDLL(shim).vnpu_probe
        ctypes.CDLL(library)
    except OSError as error:
        sys.exit(str(error))
    probe.restype = ctypes.c_int64
    count = probe(int(index), ctypes.byref(device))
    texts = {key: getattr(device, key).decode(errors="replace") for key in ("model", "address", "selector")}
    print("\n" + json.dumps({"count": count, "memory": device.memory, **texts}))
