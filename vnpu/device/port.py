"""A port: the PCI device of one slice in one VM.

QEMU never reconnects, so this is a process of its own that outlives the card's others. It alone
maps the window, and reaches workers as an ordinary client.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

from vnpu.device.guest_session import GuestSession, HeldSlice
from vnpu.device.ivshmem import IvshmemLink
from vnpu.host import daemons
from vnpu.host.loop import Loop
from vnpu.wire import sockets
from vnpu.wire.window import Identity


class Port:
    def __init__(self, listener: socket.socket, held: HeldSlice, memory: int) -> None:
        self._listener, self._held = listener, held
        self._identity = Identity(held.name, memory)
        self._link: IvshmemLink | None = None
        self._session: GuestSession | None = None
        self._session_number = 0
        self._unfinished = False
        self._loop = Loop()
        self._loop.watch(listener, self._accept)

    def step(self) -> None:
        self._loop.step(0 if self._unfinished else None)
        self._unfinished = False
        link = self._link
        if link is None:
            return
        wanted = link.window.session_wanted
        if wanted != self._session_number:
            self._end_session()
            self._session = GuestSession(link.window, self._held, self._loop)
            link.window.publish_identity()
            link.window.session_granted = self._session_number = wanted
            link.interrupt()
        if self._session is not None:
            self._unfinished = self._session.pump()
            if self._session.take_interrupt():
                link.interrupt()

    def disconnect(self) -> None:
        self._end_session()
        if self._link is not None:
            self._loop.forget(self._link.qemu)
            self._loop.forget(self._link.doorbell)
            self._link.close()
            self._link = None

    def _accept(self) -> None:
        try:
            qemu, _ = self._listener.accept()
        except OSError:
            return
        qemu.setblocking(False)
        if self._link is not None and _connected(self._link.qemu):
            qemu.close()  # A slice has one guest; a second QEMU must not take it from the first.
            return
        self.disconnect()
        self._link = IvshmemLink(qemu, self._identity)
        self._loop.watch(qemu, self.disconnect)  # QEMU sends nothing, so readable means gone.
        self._loop.watch(self._link.doorbell, self._link.clear_doorbell)

    def _end_session(self) -> None:
        if self._session is not None:
            self._session.end()
        self._session, self._session_number = None, 0


def _connected(qemu: socket.socket) -> bool:
    try:
        qemu.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def main(folder: str, path: str, owner: str, card_folder: str, slices_folder: str, memory: str) -> None:
    def prepare(cleanup: contextlib.ExitStack) -> Callable[[], None]:
        listener = sockets.listen(Path(path), 0o600)
        os.chown(path, int(owner), -1)
        held = HeldSlice(Path(folder).name, Path(card_folder), Path(slices_folder))
        port = Port(listener, held, int(memory))
        cleanup.callback(port.disconnect)
        return port.step

    daemons.run(Path(folder), prepare)
