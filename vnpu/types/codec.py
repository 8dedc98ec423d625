"""Dataclasses to and from plain JSON values. A named tuple goes only to them, and becomes an object too."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from cattrs import Converter

T = TypeVar("T")


class Sparse:
    """In the plain form of such a dataclass, a field that has its default is left out."""


class Extensible:
    """In the plain form of such a dataclass, the entries of its field `extra` stand beside its other fields."""


@functools.cache
def _converter() -> "Converter":
    from cattrs.gen import make_dict_unstructure_fn
    from cattrs.preconf.json import make_converter  # Here, since it is slow to import and many commands need none.

    converter = make_converter(detailed_validation=False)

    def unstructuring(kind: Any) -> Any:
        hook = make_dict_unstructure_fn(kind, converter, _cattrs_omit_if_default=issubclass(kind, Sparse))
        return hook if issubclass(kind, Sparse) else lambda value: (plain := hook(value)) | plain.pop("extra")

    converter.register_structure_hook_func(lambda kind: kind is object, lambda plain, _: plain)
    converter.register_unstructure_hook_func(
        lambda kind: isinstance(kind, type) and hasattr(kind, "_asdict"), lambda row: to_plain(row._asdict())
    )
    converter.register_unstructure_hook_factory(
        lambda kind: isinstance(kind, type) and issubclass(kind, Sparse | Extensible), unstructuring
    )
    return converter


def to_plain(value: object) -> Any:
    return _converter().unstructure(value)


def from_plain(kind: type[T], plain: object) -> T:
    """A missing field takes its default, and an unknown one is passed over."""
    return _converter().structure(plain, kind)
