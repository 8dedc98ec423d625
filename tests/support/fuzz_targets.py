"""What the fuzzer and the property tests feed bytes to. Each target returns, or has found a fault.

To fuzz one: python -m tests.support.fuzz_targets TARGET [LIBFUZZER ARGUMENTS]
"""

import contextlib
import functools
import os
import select
import socket
import struct
import sys

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["vnpu"]):
        import vnpu.card.port  # noqa: F401

from tests.support.played_qemu import framed
from vnpu.card.port.background import BackgroundCalls
from vnpu.card.port.guest_session import Backing
from vnpu.card.port.vfio_user import VfioUserLink
from vnpu.linux.loop import Loop
from vnpu.types.errors import ProtocolError
from vnpu.wire.messages import Receiver
from vnpu.wire.ring import HEADER_SIZE, Queue, ScatteredQueue, Side, relay
from vnpu.wire.window import Identity

_RECORD = struct.Struct("BBB")


class _NoCard:
    def answer(self, request):
        return {}

    def end(self):
        pass


@functools.cache
def _backing_and_ram():
    loop, ram = Loop(), os.memfd_create("ram")
    os.ftruncate(ram, 1 << 16)
    return Backing(_NoCard(), loop, BackgroundCalls(loop), []), ram


def _records(data):
    while len(data) >= _RECORD.size:
        kind, choice, length = _RECORD.unpack_from(data)
        yield kind, choice, data[_RECORD.size :][:length]
        data = data[_RECORD.size + length :]


def vfio_user(data):
    """Each record is a message, with up to three descriptors; or, so that framing is tried too, raw bytes."""
    (backing, ram), (qemu, port) = _backing_and_ram(), socket.socketpair()
    before = len(os.listdir("/proc/self/fd"))
    with qemu, port:
        port.setblocking(False)
        qemu.setblocking(False)
        qemu.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        link = VfioUserLink(port, Identity("fuzzed", 1), backing, (1, 2))
        link._stream._await_room = functools.partial(_drain, qemu)
        greeting = [] if data[:1] == b"\1" else [(1, 0, bytes(4))]
        for kind, choice, payload in [*greeting, *_records(data)]:
            sent = framed(kind % 20, payload, flags=choice & 16) if kind < 240 else payload
            socket.send_fds(qemu, [sent], [ram] * (choice & 3))
            if not _serve(link, port, backing):
                break
            _drain(qemu)
        link.close()
        del link  # A mapping holds a descriptor for as long as it lives.
        assert len(os.listdir("/proc/self/fd")) == before, "a descriptor has leaked"


def _serve(link, port, backing):
    while select.select([port], [], [], 0)[0]:
        if not link.hear():
            return False
        link.function.pump()
        while not backing.background.are_done:
            backing.loop.step()
    return True


def _drain(qemu):
    with contextlib.suppress(BlockingIOError):
        while qemu.recv(1 << 20):
            pass


def rings(data):
    """Each record is bytes sent properly, or garbage in the header. They cross a scattered queue, to be parsed."""
    memory = memoryview(bytearray(HEADER_SIZE + 2 * 100))
    client = Queue(memory, Side.CLIENT)
    port = ScatteredQueue([memory[: HEADER_SIZE + 7], memory[HEADER_SIZE + 7 : -50], memory[-50:]])
    onward = memoryview(bytearray(HEADER_SIZE + 2 * 61))
    sink, receiver = Queue(onward, Side.CLIENT), Receiver(Queue(onward, Side.CARD), 1000)
    with contextlib.suppress(ProtocolError):
        for kind, choice, payload in _records(data):
            if kind >= 240:
                memory[choice : choice + len(payload)] = payload
                payload = b""
            elif kind % 2:
                payload = b"vNPU" + struct.pack("<I", len(payload)) + payload
            unsent = memoryview(payload)
            for _ in range(10):
                unsent = unsent[client.write(unsent) :]
                relay(port, sink)
                message = receiver.poll()
                assert message is None or sum(map(len, message.parts or ())) <= 1000


def _record(kind, choice, payload):
    return _RECORD.pack(kind, choice, len(payload)) + payload


SEEDS = {
    "vfio_user": [
        _record(1, 0, bytes(4) + b'{"capabilities":{"pgsizes":4096}}\0'),
        _record(2, 1, struct.pack("=IIQQQ", 32, 3, 0, 4096, 8192)),
        _record(3, 0, struct.pack("=IIQQ", 24, 0, 4096, 8192)),
        _record(5, 0, struct.pack("=IIIIQQ", 32, 0, 2, 0, 0, 0)),
        _record(8, 1, struct.pack("=IIIII", 20, 36, 1, 0, 1)),
        _record(9, 0, struct.pack("=QII", 0, 7, 256)),
        _record(10, 0, struct.pack("=QIIH", 0x68, 7, 2, 0x8000)),
        _record(10, 0, struct.pack("=QIIQ", 128, 2, 8, 1))
        + _record(10, 0, struct.pack("=QII", 8192, 2, 33) + b'vNPU\x19\0\0\0{"op":"ping","parts":[]} ')
        + _record(10, 0, struct.pack("=QIIQ", 4096, 2, 8, 33)),
    ],
    "rings": [_record(1, 0, b'{"parts":[3,0]}') + _record(0, 0, b"abc"), _record(240, 0, b"\xff")],
}

if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], {"vfio_user": vfio_user, "rings": rings}[sys.argv[1]])
    atheris.Fuzz()
