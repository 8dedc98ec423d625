"""Times one client's requests, for its slice's meter and for a profile."""

import time

from vnpu.card.meter import Meter
from vnpu.card.tracer import Tracer
from vnpu.types.errors import DoesNotFit
from vnpu.wire.documents import Document
from vnpu.wire.heap import UNMAPPED


class Request:
    """It is rung for, taken up, received whole, started, answered, and its reply sent whole."""

    is_cancelled = is_repeated = False
    started = staged = 0

    def __init__(self, document: Document, parts: list[bytearray] | None, rung: int, taken_up: int) -> None:
        self.document, self.parts, self.size = document, parts, sum(map(len, parts or ()))
        self.op, number = document.get("op"), document.get("id")
        self.number = number if type(number) is int else None
        self.is_alone = self.op != "run" and self.op != "move"  # No call of the slice's runs beside it.
        self.rung, self.taken_up, self.received = rung, taken_up, time.monotonic_ns()

    def numbered(self, reply: Document) -> Document:
        return reply if self.number is None else {**reply, "id": self.number}


class Stopwatch:
    def __init__(self, meter: Meter, tracer: Tracer, number: int) -> None:
        self._meter, self.tracer, self.number = meter, tracer, number
        self.unsent: list[tuple[Request, Document, int, int]] = []

    def answered(self, request: Request, reply: Document, parts: list[memoryview], when: int) -> None:
        request.parts = None
        self.unsent.append((request, reply, sum(map(len, parts)), when))

    def repeated(self, request: Request, size: int) -> None:
        """For a routine's reply, which is sent whole, and never during a profile."""
        self._meter.count_bytes(request.size + request.staged, size)
        self._meter.count_call(time.monotonic_ns() - request.rung)

    def sent(self) -> None:
        now = time.monotonic_ns()
        for request, reply, size, answered in self.unsent:
            if "error" in reply and (reply["cause"] == UNMAPPED or "same_as" in request.document):
                continue  # The client has another way.
            sizes = request.size + request.staged, size
            if request.op != "load":
                self._meter.count_bytes(*sizes)
            if "error" not in reply:
                if request.op == "run":
                    self._meter.count_call(now - request.rung)
            elif not request.document.get("again") and not request.is_cancelled:
                self._meter.count_failure(out_of_memory=reply["status"] == DoesNotFit.exit_status)
            if request.rung < self.tracer.until and request.op not in ("share", "cancel"):
                # The time for which it lay here whole is waiting too.
                taken_up = request.started - (request.received - request.taken_up)
                times = request.rung, taken_up, request.started, answered, now
                facts = {"times": times, "bytes": sizes, "failed": "error" in reply}
                self.tracer.span(op=str(request.op)[:20], session=self.number, **facts)
        self.unsent.clear()
