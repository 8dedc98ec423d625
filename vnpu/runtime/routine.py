"""A call that a program makes again and again, with only its tensors' values changed. vnpu.card.routine answers it."""

from __future__ import annotations

from typing import NamedTuple

from vnpu.wire.documents import Document
from vnpu.wire.pattern import Pattern, is_plain_call
from vnpu.wire.ring import RING_SIZE, Queue


class Routine(NamedTuple):
    document: Document
    request: Pattern
    reply: Pattern

    @classmethod
    def of(cls, queue: Queue, request: Document, reply: Document, staging: memoryview | None) -> Routine | None:
        if not is_plain_call(request) or request["id"] or reply.keys() != {"outputs", "id", "parts"}:
            return None
        there = Pattern.of(queue, request, "inputs", staging, RING_SIZE)  # A guest has no staging.
        back = Pattern.of(queue, reply, "outputs")
        return cls(request, there, back) if there and back else None
