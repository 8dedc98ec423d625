"""A port: the PCI device of one slice in one VM.

QEMU never reconnects, so this is a process of its own that outlives the card's others. It alone
maps the window and the guest's RAM, and reaches workers as an ordinary client.
"""

import contextlib
import functools
import logging
import os
import select
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from vnpu.card.port.background import BackgroundCalls
from vnpu.card.port.card_client import CardClient
from vnpu.card.port.guest_session import Backing
from vnpu.card.port.ivshmem import IvshmemLink, turn_away
from vnpu.card.port.vfio_user import VfioUserLink
from vnpu.linux import daemons
from vnpu.linux.loop import Loop
from vnpu.types import transports
from vnpu.wire import sockets
from vnpu.wire.window import Identity

log = logging.getLogger(__name__)
_CREDENTIALS = struct.Struct("iII")


class Port:
    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        card: CardClient,
        transport: str,
        pci_id: str,
        admits: Callable[[socket.socket], bool] = lambda _: True,
    ) -> None:
        self._listener, self._identity, self._admits = listener, identity, admits
        self._transport, self._pci_id = transport, transports.parse_pci_id(pci_id)
        self._connected: tuple[socket.socket, IvshmemLink | VfioUserLink] | None = None
        self._unfinished = False
        self._loop = Loop()
        self._backing = Backing(card, self._loop, BackgroundCalls(self._loop))
        self._loop.watch(listener, self._accept)

    def step(self) -> None:
        self._loop.step(0 if self._unfinished else None)
        self._unfinished = False
        if self._connected is not None:
            link = self._connected[1]
            self._unfinished = link.function.pump()
            if link.function.take_interrupt():
                link.interrupt()

    def disconnect(self) -> None:
        if self._connected is not None:
            (qemu, link), self._connected = self._connected, None
            link.close()
            self._loop.forget(qemu)
            qemu.close()

    def _accept(self) -> None:
        try:
            qemu, _ = self._listener.accept()
        except OSError:
            return
        qemu.setblocking(False)
        if not self._admits(qemu) or (self._connected is not None and not _has_hung_up(self._connected[0])):
            log.warning("The slice '%s' turned away a QEMU that is not its own VM's.", self._identity.name)
            if self._transport == transports.IVSHMEM:
                turn_away(qemu)
            qemu.close()
            return
        self.disconnect()
        link: IvshmemLink | VfioUserLink
        if self._transport == transports.VFIO_USER:
            link = VfioUserLink(qemu, self._identity, self._backing, self._pci_id)
        else:
            link = IvshmemLink(qemu, self._identity, self._backing)
        self._connected = qemu, link
        self._loop.watch(qemu, lambda: None if link.hear() else self.disconnect())


def _has_hung_up(qemu: socket.socket) -> bool:
    hang_up = select.poll()
    hang_up.register(qemu, select.POLLRDHUP)
    return bool(hang_up.poll(0))


def _is_owner(folder: Path, qemu: socket.socket) -> bool:
    """A stale or cloned domain names this socket too, and runs as the same user. libvirt gives each QEMU its UUID."""
    pid, _, _ = _CREDENTIALS.unpack(qemu.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    try:
        owner = (folder / transports.OWNER_FILE).read_bytes()
        return not owner or b"\0-uuid\0%s\0" % owner in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def main(folder: str, owner: str, card_folder: str, slices: str, memory: str, transport: str, pci_id: str) -> None:
    def prepare(cleanup: contextlib.ExitStack) -> Callable[[], None]:
        name, path = Path(folder).name, Path(folder, transports.SOCKETS[transport])
        listener = sockets.listen(path, 0o600)
        os.chown(path, int(owner), -1)
        card = CardClient(name, Path(card_folder), Path(slices))
        admits = functools.partial(_is_owner, Path(folder))
        port = Port(listener, Identity(name, int(memory)), card, transport, pci_id, admits)
        cleanup.callback(port.disconnect)
        return port.step

    daemons.run(Path(folder), prepare)
