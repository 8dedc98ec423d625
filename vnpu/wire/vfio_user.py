"""The messages of QEMU's vfio-user protocol, and their framing on a Unix socket."""

import enum
import os
import select
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vnpu.types.errors import ProtocolError

MAJOR, MINOR = 0, 1
MAX_TRANSFER = 1 << 20  # What a peer assumes if it is not told.
MAX_DESCRIPTORS = 1

HEADER = struct.Struct("=HHIII")  # id, command, size, flags, errno
VERSION = struct.Struct("=HH")
DMA_MAP = struct.Struct("=IIQQQ")  # argsz, flags, offset, address, size
DMA_UNMAP = struct.Struct("=IIQQ")  # argsz, flags, address, size
DEVICE_INFO = struct.Struct("=IIII")  # argsz, flags, regions, interrupts
REGION_INFO = struct.Struct("=IIIIQQ")  # argsz, flags, index, capabilities, size, offset
IRQ_INFO = struct.Struct("=IIII")  # argsz, flags, index, count
IRQ_SET = struct.Struct("=IIIII")  # argsz, flags, index, start, count
ACCESS = struct.Struct("=QII")  # offset, region, count

TYPE_MASK, REPLY, NO_REPLY, ERROR = 0xF, 1, 1 << 4, 1 << 5
_LARGEST = HEADER.size + ACCESS.size + MAX_TRANSFER
_SEND_TIMEOUT_MS = 10_000


class Command(enum.IntEnum):
    VERSION = 1
    DMA_MAP = 2
    DMA_UNMAP = 3
    DEVICE_GET_INFO = 4
    DEVICE_GET_REGION_INFO = 5
    DEVICE_GET_IRQ_INFO = 7
    DEVICE_SET_IRQS = 8
    REGION_READ = 9
    REGION_WRITE = 10
    DEVICE_RESET = 13


class Message(NamedTuple):
    id: int
    command: int
    flags: int
    payload: bytes
    descriptors: list[int]  # They are closed once it is answered.


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Stream:
    """The server's end. It never reads past a message, so each descriptor stays with the one that brought it."""

    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer
        self._data = bytearray()
        self._descriptors: list[int] = []

    def receive(self) -> Message | None:
        """None until a whole message has come. Raises if the peer has left, or is beyond understanding."""
        while missing := self._size() - len(self._data):
            try:
                data, descriptors, _, _ = socket.recv_fds(self._peer, missing, MAX_DESCRIPTORS + 1)
            except BlockingIOError:
                return None
            self._data += data
            self._descriptors += descriptors
            if not data or len(self._descriptors) > MAX_DESCRIPTORS:
                raise ProtocolError("The peer hung up, or sent too many descriptors.")
        number, command, _, flags, _ = HEADER.unpack_from(self._data)
        message = Message(number, command, flags, bytes(self._data[HEADER.size :]), self._descriptors)
        self._data, self._descriptors = bytearray(), []
        return message

    def reply(self, request: Message, payload: bytes = b"", descriptors: Sequence[int] = (), error: int = 0) -> None:
        if request.flags & NO_REPLY:
            return
        flags = REPLY | (ERROR if error else 0)
        data = memoryview(HEADER.pack(request.id, request.command, HEADER.size + len(payload), flags, error) + payload)
        while data:
            try:
                sent = socket.send_fds(self._peer, [data], descriptors) if descriptors else self._peer.send(data)
                data, descriptors = data[sent:], ()
            except BlockingIOError:
                self._await_room()

    def close(self) -> None:
        close_all(self._descriptors)
        self._descriptors = []

    def _await_room(self) -> None:
        room = select.poll()
        room.register(self._peer, select.POLLOUT)
        if not room.poll(_SEND_TIMEOUT_MS):
            raise ProtocolError("The peer does not read its replies.")

    def _size(self) -> int:
        if len(self._data) < HEADER.size:
            return HEADER.size
        size: int = HEADER.unpack_from(self._data)[2]
        if not HEADER.size <= size <= _LARGEST:
            raise ProtocolError(f"A message cannot have {size} bytes.")
        return size
