"""The worker's end of a connection, where a doorbell also tells the time and may bring descriptors."""

import array
import contextlib
import os
import socket
from collections.abc import Iterator

from vnpu.types.errors import BadInput
from vnpu.wire.channel import Channel
from vnpu.wire.heap import MOST_DESCRIPTORS, UNMAPPED
from vnpu.wire.ring import Side

_LONGEST_WAIT = 600 * 10**9
_ANCILLARY_SIZE = socket.CMSG_LEN(4 * MOST_DESCRIPTORS)
_MOST_BELLS = 1000


class ClientChannel(Channel):
    def __init__(self, peer: socket.socket, memory: int) -> None:
        super().__init__(peer, memory, Side.CARD)
        self._last_bell = b""
        self._descriptors: list[int] = []

    def listen(self) -> bool:
        try:
            return self._receive()
        except BlockingIOError:
            return True
        except OSError:
            return False

    def rung_at(self, now: int) -> int:
        """A peer may ring with any bytes, or by another clock."""
        bell, self._last_bell = self._last_bell, b""
        said = int.from_bytes(bell[-8:], "little")
        return said if said and 0 <= now - said < _LONGEST_WAIT and not len(bell) % 8 else now

    @contextlib.contextmanager
    def descriptors(self, count: int) -> Iterator[list[int]]:
        """Those that were sent before the request in hand. They are closed afterwards."""
        with contextlib.suppress(OSError):
            for _ in range(_MOST_BELLS):
                if len(self._descriptors) >= count or not self._receive():
                    break
        taken, self._descriptors = (self._descriptors, []) if count else ([], self._descriptors)
        try:
            if len(taken) != count:
                raise BadInput("The request's descriptors did not arrive.").caused_by(UNMAPPED)
            yield taken
        finally:
            _close(taken)

    def hang_up(self) -> None:
        _close(self._descriptors)
        super().hang_up()

    def _receive(self) -> bool:
        self._last_bell, ancillary, _, _ = self.socket.recvmsg(4096, _ANCILLARY_SIZE)
        for _, kind, data in ancillary:
            if kind == socket.SCM_RIGHTS:
                _close(self._descriptors)
                self._descriptors = list(array.array("i", data))
        return bool(self._last_bell)


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
