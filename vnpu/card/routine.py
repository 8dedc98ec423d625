"""A call that comes again and again, with only its tensors' values changed. It was checked the first time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vnpu.wire.documents import Document
from vnpu.wire.pattern import Pattern

Reply = tuple[Document, list[memoryview]]


class Routine(NamedTuple):
    request: Pattern
    reply: Pattern
    engine: Callable[[list[str], dict[str, Any], Any], list[Any]]
    other_reply: Callable[[list[Any]], Reply]  # For outputs whose shapes depend on the values.
