"""A client that speaks the wire protocol by hand, to do what the runtime never would."""

import contextlib
import mmap
import os
import socket

from vnpu.wire import sockets


class RawClient:
    def __init__(self, path):
        self.socket = sockets.connect(path, 10)
        _, (self.memfd,), _, _ = socket.recv_fds(self.socket, 1024, 1)
        self.memory = mmap.mmap(self.memfd, 0)

    def ring(self):
        with contextlib.suppress(OSError):  # The worker may have hung up on the garbage already.
            self.socket.send(b"\0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        os.close(self.memfd)
