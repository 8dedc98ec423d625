"""`@frozen` is `@dataclass(frozen=True)`, put off until the class is first used.

Python compiles six methods for each. That was a third of a command's start-up, and a command uses few of them.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import TypeVar, dataclass_transform

T = TypeVar("T")
_lock = threading.RLock()


class _Fields:
    """Stands where `dataclasses` looks for them."""

    def __init__(self, made: Callable[[], type]) -> None:
        self._made = made

    def __get__(self, *_: object) -> object:
        return vars(self._made())["__dataclass_fields__"]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: type[T]) -> type[T]:
    is_made = False

    def made() -> type:
        nonlocal is_made
        with _lock:
            if not is_made:
                kind.__doc__ = kind.__doc__ or kind.__name__  # Else one is written, which is slow too.
                dataclasses.dataclass(frozen=True)(kind)
                is_made = True
        return kind

    def new(cls: type[T], /, *_: object, **__: object) -> T:
        if not is_made:
            made()
        return object.__new__(cls)

    for name, member in (("__new__", staticmethod(new)), ("__dataclass_fields__", _Fields(made))):
        setattr(kind, name, member)
    return kind
