"""Frozen dataclasses to and from plain JSON values."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    return value


def from_plain(kind: type[T], plain: Any) -> T:
    """A missing field takes its default, and an unknown one is passed over."""
    return typing.cast(T, _convert(kind, plain))


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _convert(kind: Any, plain: Any) -> Any:
    if not isinstance(plain, dict | list):
        return plain
    if isinstance(kind, types.UnionType):  # Always written with its one structured type first.
        return _convert(typing.get_args(kind)[0], plain)
    if typing.get_origin(kind) is tuple:
        return tuple(_convert(typing.get_args(kind)[0], item) for item in plain)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(plain, dict):
        fields = _field_types(kind)
        return kind(**{name: _convert(fields[name], plain[name]) for name in fields if name in plain})
    return plain
