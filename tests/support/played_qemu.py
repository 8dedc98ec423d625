"""A vfio-user client. Its numbers are those of QEMU's specification, and none is taken from the server's code."""

import contextlib
import json
import mmap
import os
import socket
import struct
import subprocess

from vnpu.guest.link import Link
from vnpu.wire import sockets
from vnpu.wire.window import Identity

VERSION, DMA_MAP, DMA_UNMAP, GET_INFO, GET_REGION_INFO, GET_REGION_IO_FDS, GET_IRQ_INFO, SET_IRQS = range(1, 9)
REGION_READ, REGION_WRITE, DMA_READ, DMA_WRITE, RESET = range(9, 14)
CONFIG, PAGE = 7, 4096


def framed(command, payload=b"", flags=0, number=0):
    return struct.pack("=HHIII", number, command, 16 + len(payload), flags, 0) + payload


@contextlib.contextmanager
def served(host, name, transport):
    """`vnpu slice-serve`: its process, and its socket."""
    path = host.folder / f"{name}.sock"
    command = [*host.command, "slice-serve", name, path, "--transport", transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            yield server, path
        finally:
            server.terminate()
    assert (server.returncode, path.exists()) == (0, False)


class PlayedQemu:
    """Once started, it also offers the agent's Link what its PCI driver would."""

    def __init__(self, path):
        self.socket = sockets.connect(path, 10)
        self.interrupt = os.eventfd(0, os.EFD_NONBLOCK)
        self.ram_file = os.memfd_create("guest-ram")
        os.ftruncate(self.ram_file, 1 << 20)
        self.ram = memoryview(mmap.mmap(self.ram_file, 0))
        self.descriptors, self._number = [], 0xFFF0

    def ask(self, command, payload=b"", descriptors=()):
        """The reply's payload. Its error is raised."""
        self._number = (self._number + 1) % 65536
        socket.send_fds(self.socket, [framed(command, payload, number=self._number)], descriptors)
        header, passed, _, _ = socket.recv_fds(self.socket, 16, 1)
        self.descriptors += passed
        if not header:
            raise EOFError
        number, echoed, size, flags, error = struct.unpack("=HHIII", header)
        assert (number, echoed, flags & ~32) == (self._number, command, 1)
        if flags & 32:
            assert size == 16
            raise OSError(error, os.strerror(error))
        reply = b""
        while len(reply) < size - 16:
            reply += self.socket.recv(size - 16 - len(reply))
        return reply

    def hello(self, minor=1, **capabilities):
        reply = self.ask(
            VERSION, struct.pack("=HH", 0, minor) + json.dumps({"capabilities": capabilities}).encode() + b"\0"
        )
        assert reply[-1] == 0
        return struct.unpack_from("=HH", reply), json.loads(reply[4:-1])["capabilities"]

    def start(self):
        self.hello()
        self.ask(GET_REGION_INFO, struct.pack("=IIIIQQ", 32, 0, 2, 0, 0, 0))
        self.window = memoryview(mmap.mmap(self.descriptors[-1], 0))
        self.set_irqs(4 | 32, descriptors=[self.interrupt])
        self.write(CONFIG, 4, b"\6")
        self.link = Link(self, Identity.unpack(bytes(self.window[:PAGE])))
        return self

    def read(self, region, offset, count):
        place = struct.pack("=QII", offset, region, count)
        reply = self.ask(REGION_READ, place)
        assert (reply[:16], len(reply)) == (place, 16 + count)
        return reply[16:]

    def write(self, region, offset, data):
        place = struct.pack("=QII", offset, region, len(data))
        assert self.ask(REGION_WRITE, place + data) == place

    def map(self, address, size, offset=0, flags=3, shared=True):
        request = struct.pack("=IIQQQ", 32, flags, offset, address, size)
        assert self.ask(DMA_MAP, request, [self.ram_file] * shared) == b""

    def unmap(self, address, size, flags=0):
        request = struct.pack("=IIQQ", 24, flags, address, size)
        assert self.ask(DMA_UNMAP, request) == request

    def set_irqs(self, flags, index=1, count=1, data=b"", descriptors=()):
        assert (
            self.ask(SET_IRQS, struct.pack("=IIIII", 20 + len(data), flags, index, 0, count) + data, descriptors) == b""
        )

    def is_present(self):
        return True

    def ring_doorbell(self):
        self.write(0, 12, bytes(4))

    def clear_interrupt(self):
        with contextlib.suppress(BlockingIOError):
            return os.eventfd_read(self.interrupt)
        return 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for descriptor in (self.interrupt, self.ram_file, *self.descriptors):
            os.close(descriptor)
