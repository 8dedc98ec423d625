"""Times one client's requests, for its slice's meter and for a profile."""

import time

from vnpu.card.meter import Meter
from vnpu.card.tracer import Tracer
from vnpu.types.errors import DoesNotFit
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document
from vnpu.wire.messages import Message


class Stopwatch:
    """A request is rung for, taken up, received whole, answered, and its reply sent whole."""

    def __init__(self, meter: Meter, tracer: Tracer, number: int) -> None:
        self._meter, self.tracer, self.number = meter, tracer, number
        self._rung = self._taken_up = 0
        self._answer: tuple[Document, Document, tuple[int, int], int, int] | None = None

    def receiving(self, channel: Channel) -> None:
        if not self._taken_up:
            self._taken_up = time.monotonic_ns()
            self._rung = channel.rung_at(self._taken_up)

    def answered(self, request: Message, reply: tuple[Document, list[memoryview]], received: int) -> None:
        sizes = sum(map(len, request.parts or ())), sum(map(len, reply[1]))
        self._answer = request.document, reply[0], sizes, received, time.monotonic_ns()

    def sent(self) -> None:
        if self._answer is None:
            return
        now, (request, reply, sizes, received, answered) = time.monotonic_ns(), self._answer
        op = request.get("op")
        if op != "load":
            self._meter.count_bytes(*sizes)
        if "error" not in reply:
            if op == "run":
                self._meter.count_call(now - self._rung)
        elif not request.get("again"):
            self._meter.count_failure(out_of_memory=reply["status"] == DoesNotFit.exit_status)
        if self._rung < self.tracer.until:
            times = self._rung, self._taken_up, received, answered, now
            self.tracer.span(op=str(op)[:20], session=self.number, times=times, bytes=sizes, failed="error" in reply)
        self._answer, self._taken_up = None, 0
