"""The event loop of vnpu's daemons: a callback for each readable descriptor.

asyncio would cost every worker and every slow guest a longer start, for nothing that they use.
"""

import select
import socket
from collections.abc import Callable

Readable = int | socket.socket


def _number(source: Readable) -> int:
    return source if isinstance(source, int) else source.fileno()


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self.poll = self._poll.poll  # For one that cannot spare the microseconds of `wait`.
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, source: Readable, callback: Callable[[], object]) -> None:
        self._poll.register(source, select.POLLIN)
        self._callbacks[_number(source)] = callback

    def await_room(self, source: Readable, is_wanted: bool) -> None:
        """Have its callback run also while it is writable."""
        self._poll.modify(source, select.POLLIN | select.POLLOUT * is_wanted)

    def forget(self, source: Readable) -> None:
        """Call before closing the descriptor."""
        if self._callbacks.pop(_number(source), None) is not None:
            self._poll.unregister(source)

    def wait(self, timeout: float | None) -> list[Callable[[], None]]:
        """Wait until something is readable, and return what is to be done about it."""
        events = self._poll.poll(None if timeout is None else max(timeout, 0) * 1000)
        return [self._unless_forgotten(number) for number, _ in events]

    def step(self, timeout: float | None = None) -> None:
        for callback in self.wait(timeout):
            callback()

    def _unless_forgotten(self, number: int) -> Callable[[], None]:
        callback = self._callbacks[number]

        def run() -> None:
            # An earlier callback may have closed this descriptor, and even reused its number.
            if self._callbacks.get(number) is callback:
                callback()

        return run
