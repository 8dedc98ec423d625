"""What a slice cannot do is refused by its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from vnpu.types.errors import BadInput


def refused(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise BadInput(f"{name} is not available on a vnpu slice, {reason}. Set VNPU_SHIM=0 for the real module.")

    return refuse
